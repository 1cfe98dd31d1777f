"""MNIST Dialog (Seo et al., 2017): questions about a grid of coloured digits."""

from seesay.tasks.mnist_dialog.generated import MnistDialog
from seesay.tasks.mnist_dialog.published import PublishedMnistDialog

__all__ = ["MnistDialog", "PublishedMnistDialog"]
