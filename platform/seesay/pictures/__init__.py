"""Draws what a model attended to."""

from seesay.pictures.figure import draw_explanation

__all__ = ["draw_explanation"]
