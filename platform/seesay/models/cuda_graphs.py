"""CUDA graphs: hundreds of small kernels for the price of one launch."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_stream = cache(torch.cuda.Stream)  # graphs share a pool's memory only within one stream


class CudaGraph:
    """Each replay reads the tensors that `work` read, and overwrites the last one's output."""

    def __init__(
        self, work: Callable[[], Tensor], device: torch.device, beside: "CudaGraph | None" = None
    ) -> None:
        """It shares memory with the graph `beside`, so that one's replay spoils its output."""
        self.graph, pool = torch.cuda.CUDAGraph(), beside.graph.pool() if beside else None
        with torch.cuda.device(device), torch.no_grad():
            work()  # compiles the kernels, which a capture cannot
            # Other threads go on using the GPU meanwhile, to extract features.
            with torch.cuda.graph(self.graph, pool, _stream(device), "thread_local"):
                self.output = work()

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output
