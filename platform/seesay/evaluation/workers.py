"""Spreads the pieces over Ray workers, and gives their predictions in the set's order."""

import math
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from seesay.cluster import absolute_url, connect, place
from seesay.errors import SeesayError
from seesay.evaluation.loading import ready
from seesay.evaluation.plan import Piece
from seesay.evaluation.predictor import Predictor
from seesay.models.protocol import DialogModel
from seesay.scoring.metrics import Predictions

RESTARTS = 2  # of a worker that dies; it then does its pieces again


def predict_on_ray(
    predictor: Predictor,
    model: DialogModel | str | Path,
    precision: str,
    pieces: Sequence[Piece],
    workers: int,
) -> Generator[Predictions, None, None]:
    """Workers load a model's folder themselves. A model in memory is sent to them."""
    source = model if isinstance(model, DialogModel) else absolute_url(str(model))
    with connect():
        import ray

        placement = place(min(workers, len(pieces)))
        kind = "GPU" if placement.on_gpus else "CPU"
        print(f"Evaluating on {placement.workers} {kind} worker(s)", file=sys.stderr)
        # At most one core is reserved, so that other actors on the node cannot block the run.
        cores = math.floor(min(1, placement.cores) * 100) / 100
        actor: Any = ray.remote(_Worker).options(
            num_gpus=int(placement.on_gpus),
            num_cpus=0 if placement.on_gpus else cores,
            scheduling_strategy="SPREAD",
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
        )
        load = partial(ready, source, precision, "cuda" if placement.on_gpus else "cpu")
        actors = [
            actor.remote(predictor, load, placement.threads) for _ in range(placement.workers)
        ]
        try:
            tasks = [a.predict.remote(p) for a, p in zip(cycle(actors), pieces, strict=False)]
            while tasks:
                yield from ray.get(tasks.pop(0))
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, SeesayError) else error from None
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[:300]
            raise SeesayError(f"a worker was lost {RESTARTS + 1} times: {cause}") from error
        finally:
            for worker in actors:
                ray.kill(worker)


class _Worker:
    def __init__(self, predictor: Predictor, load: Callable[[], DialogModel], threads: int) -> None:
        torch.set_num_threads(threads)
        # The first task loads the model, since a task's errors reach the user as they were raised.
        self.predictor, self.model = predictor, cache(load)

    def predict(self, piece: Piece) -> list[Predictions]:
        return list(self.predictor.run(self.model(), [piece]))
