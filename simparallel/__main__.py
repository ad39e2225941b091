"""`python -m simparallel`."""

import sys

from simparallel.cli import main

sys.exit(main())
