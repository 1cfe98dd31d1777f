import sys

from seesay_cli.main import launch

sys.exit(launch())
