"""COMET's metrics and prediction files."""
