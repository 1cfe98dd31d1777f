"""The order of training data: a function of the seed and the number of dialogs alone."""

from functools import lru_cache

import numpy as np


def batches_per_epoch(dialogs: int, batch_size: int) -> int:
    return -(-dialogs // batch_size)


def global_batch(number: int, dialogs: int, batch_size: int, seed: int) -> np.ndarray:
    """The indices in batch `number`, from 0. An epoch's last batch holds what is left of it."""
    epoch, within = divmod(number, batches_per_epoch(dialogs, batch_size))
    return shuffled(dialogs, seed, epoch)[within * batch_size : (within + 1) * batch_size]


@lru_cache(maxsize=2)
def shuffled(dialogs: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen: a run resumes alike under any NumPy.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(dialogs)
