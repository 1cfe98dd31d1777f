"""Flan-T5 over packed tokens."""
