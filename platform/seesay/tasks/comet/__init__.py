"""COMET (Moon et al., 2022): dialogs about an album that is kept as a memory graph."""
