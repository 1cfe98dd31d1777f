"""seesay beside its peers, in one run: `python -m benchmarks --help`."""

import sys
from pathlib import Path

# GPU machines often have the checkout and PyTorch, but no install of seesay.
sys.path += [str(Path(__file__).parent.parent / root) for root in ("kernels", "platform")]
