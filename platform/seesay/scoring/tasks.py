"""The tasks that have metrics or prediction files of their own. Any other has `Metrics`."""

from seesay.scoring.comet.metrics import CometMetrics
from seesay.scoring.metrics import DetailedMetrics, Metrics
from seesay.scoring.visdial import VisDialMetrics
from seesay.scoring.vqa import VqaMetrics

METRICS: dict[str, type[Metrics]] = {
    "visdial": VisDialMetrics,
    "comet": CometMetrics,
    "comet-generated": CometMetrics,
    "mnist-dialog": DetailedMetrics,
    "mnist-dialog-published": DetailedMetrics,
    "jsonl": VqaMetrics,
    "table": VqaMetrics,
}
