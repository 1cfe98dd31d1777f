"""VisDial's metrics of one turn. `ranks[i]` is the rank of option i, and 1 is the best."""

from collections.abc import Sequence

import numpy as np

from seesay.dialog import Turn


def ranks_from_scores(turn: Turn, scores: Sequence[float]) -> list[int]:
    """Among equal scores the true answer comes last, and the others least relevant first."""
    is_true = np.arange(len(scores)) == turn.answer_index
    relevance = np.array(turn.relevance or [0] * len(scores))
    best_first = np.lexsort((relevance, is_true, np.negative(scores)))  # the last key leads
    return (best_first.argsort() + 1).tolist()


def has_labels(turn: Turn) -> bool:
    return bool(turn.options) and (turn.answer_index is not None or any(turn.relevance))


def rank_metrics(turn: Turn, ranks: Sequence[int]) -> dict[str, float]:
    """Those that the turn has labels for."""
    metrics: dict[str, float] = {}
    if turn.answer_index is not None:
        rank = ranks[turn.answer_index]
        metrics |= {f"r@{k}": rank <= k for k in (1, 5, 10)} | {"mean": rank, "mrr": 1 / rank}
    if any(turn.relevance):
        metrics["ndcg"] = _ndcg(np.array(turn.relevance), ranks)
    return metrics


def _ndcg(relevance: np.ndarray, ranks: Sequence[int]) -> float:
    """With linear gain, over as many places as there are relevant options."""
    k = np.count_nonzero(relevance)
    discounts = 1 / np.log2(np.arange(k) + 2)
    ranked, ideal = relevance[np.argsort(ranks)], np.sort(relevance)[::-1]
    return float((ranked[:k] @ discounts) / (ideal[:k] @ discounts))
