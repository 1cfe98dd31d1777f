"""Draws what a model attended to."""
