"""`python -m sota_fast` runs the `sota-fast` command."""

import sys

from sota_fast.cli import main

sys.exit(main())
