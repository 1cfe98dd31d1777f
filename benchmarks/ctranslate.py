"""A transformers T5 in CTranslate2, on a CPU.

It runs in a process of its own: beside PyTorch's OpenMP threads, its own would slow both down.
"""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

import torch

_translator: Any = None  # in that process


def installed() -> bool:
    if not (found := find_spec("ctranslate2") is not None):
        print("ctranslate2 is not installed, so that peer is left out")
    return found


class CTranslate:
    def __init__(self, t5: Any, compute_type: str = "int8", workers: int = 1) -> None:
        """The workers share PyTorch's number of threads, and each batch."""
        from ctranslate2.converters.transformers import T5Loader

        loader = T5Loader()
        with torch.no_grad():
            spec = loader.get_model_spec(t5)
        loader.set_vocabulary(spec, [str(token) for token in range(t5.config.vocab_size)])
        spec.config.decoder_start_token = spec.config.bos_token = "0"
        spec.config.eos_token, spec.config.unk_token = "1", "2"
        spec.validate()
        spec.optimize(compute_type)
        self.workers, threads = workers, max(torch.get_num_threads() // workers, 1)
        self.process = ProcessPoolExecutor(1, get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder:
            spec.save(folder)
            self.process.submit(_load, folder, compute_type, workers, threads).result()

    def generate(
        self, prompts: Sequence[Sequence[int]], limits: Sequence[int], may_end: bool = True
    ) -> list[list[int]]:
        """Greedy answers to one batch. Each leaves the batch when it reaches its limit."""
        return self.process.submit(_generate, prompts, limits, may_end, self.workers).result()


def _load(folder: str, compute_type: str, workers: int, threads: int) -> None:
    import ctranslate2

    global _translator
    _translator = ctranslate2.Translator(
        folder, compute_type=compute_type, inter_threads=workers, intra_threads=threads
    )


def _generate(
    prompts: Sequence[Sequence[int]], limits: Sequence[int], may_end: bool, workers: int
) -> list[list[int]]:
    def start(share: slice) -> list[Any]:
        own = limits[share]
        return _translator.translate_batch(
            [[str(token) for token in prompt] for prompt in prompts[share]],
            beam_size=1,
            min_decoding_length=0 if may_end else max(own),
            max_decoding_length=max(own),
            callback=lambda made: made.step + 1 >= own[made.batch_id],
            asynchronous=True,
        )

    size = -(-len(prompts) // workers)
    jobs = [job for n in range(0, len(prompts), size) for job in start(slice(n, n + size))]
    return [[int(token) for token in job.result().hypotheses[0]] for job in jobs]
