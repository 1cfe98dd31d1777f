import sys

from seesay_cli.main import main

sys.exit(main())
