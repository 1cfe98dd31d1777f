"""The order of training data: a function of the seed and the shard set alone."""

from functools import lru_cache

import numpy as np

BUNDLE_TURNS = 4  # about one picture, that travel together so that a step reads it once for all
LEAST_BUNDLES = 8  # in a batch: with fewer pictures, a step would learn too much of each


class Order:
    """Each epoch shuffles bundles of dialogs. `pictures` says which dialogs have one in common."""

    def __init__(
        self,
        pictures: np.ndarray,
        turns_each: float,
        batch_size: int,
        seed: int,
        bundle: int | None = None,
    ) -> None:
        self.pictures, self.batch_size, self.seed = pictures, batch_size, seed
        most = bundle or min(round(BUNDLE_TURNS / turns_each), batch_size // LEAST_BUNDLES)
        self.bundle = max(1, min(most, int(np.bincount(pictures).max())))
        self.batches_per_epoch = batches_per_epoch(len(pictures), batch_size)
        self._latest = -1, pictures

    def slices(self, number: int, ranks: int = 1) -> list[np.ndarray]:
        """Each rank's indices in batch `number`, from 0. An epoch's last batch may be short."""
        epoch, within = divmod(number, self.batches_per_epoch)
        if (latest := self._latest)[0] != epoch:
            latest = self._latest = epoch, self._epoch(epoch)
        indices = latest[1][within * self.batch_size : (within + 1) * self.batch_size]
        # Gathered, so that ranks seldom part a picture.
        return np.array_split(_gathered(indices, self.pictures[indices]), ranks)

    def _epoch(self, epoch: int) -> np.ndarray:
        indices = shuffled(len(self.pictures), self.seed, epoch)
        if self.bundle == 1:
            return indices
        by_picture = indices[np.argsort(self.pictures[indices], kind="stable")]
        pictures = self.pictures[by_picture]
        opens = (np.arange(len(indices)) - pictures.searchsorted(pictures)) % self.bundle == 0
        positions = np.random.RandomState([self.seed % 2**32, epoch, 1]).permutation(opens.sum())
        return by_picture[np.argsort(positions[opens.cumsum() - 1], kind="stable")]


def batches_per_epoch(dialogs: int, batch_size: int) -> int:
    return -(-dialogs // batch_size)


@lru_cache(maxsize=2)
def shuffled(dialogs: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen: a run resumes alike under any NumPy.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(dialogs)


def _gathered(indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group's members, moved up to its first."""
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    return indices[np.argsort(firsts[group_of], kind="stable")]
