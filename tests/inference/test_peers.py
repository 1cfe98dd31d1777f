"""The benchmarks' peer does the same work as seesay."""

import torch

from benchmarks import generate as benchmark
from benchmarks.ctranslate import CTranslate
from benchmarks.harness import Options


@torch.no_grad()
def test_ctranslate2_writes_what_transformers_does_up_to_each_limit(twins):
    t5, prompts, limits = twins[1].t5.cpu(), [[9, 8, 7, 1], [30, 1], [5, 6, 1]], [4, 2, 5]
    expected = [
        t5.generate(torch.tensor([prompt]), max_new_tokens=limit)[0, 1:].tolist()
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    assert CTranslate(t5, "float32", workers=2).generate(prompts, limits) == expected


def test_the_generate_benchmark_meets_both_peers():
    results = list(benchmark.run(Options(torch.device("cpu"), tiny=True)))
    assert [result.peer for result in results] == ["transformers"] * 4 + ["ctranslate2"] * 2
