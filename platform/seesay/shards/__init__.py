"""Dialogs and their features as WebDataset shards, on any fsspec URL."""

from seesay.shards.reader import ShardSet
from seesay.shards.writer import ShardWriter

__all__ = ["ShardSet", "ShardWriter"]
