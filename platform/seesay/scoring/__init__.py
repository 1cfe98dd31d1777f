"""The official metrics and prediction files of VisDial and COMET. Nothing here needs torch."""
