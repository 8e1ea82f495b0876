"""`python -m xattn` is the `xattn` command."""

import sys

from xattn.cli import main

if __name__ == "__main__":
    sys.exit(main())
