"""Attention restricted by a boolean adjacency: a Triton kernel, and a PyTorch path."""

from seesay_kernels.adjacency import Adjacency, KeyLengths
from seesay_kernels.attention import adjacency_attention
from seesay_kernels.bias import RelativeBias, t5_buckets

__all__ = ["Adjacency", "KeyLengths", "RelativeBias", "adjacency_attention", "t5_buckets"]
