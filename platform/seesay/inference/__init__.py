"""Generation and ranking, written once for Python, `evaluate` and HTTP."""
