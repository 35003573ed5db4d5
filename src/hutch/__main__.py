"""`python -m hutch`."""

import sys

from hutch._cli import main

if __name__ == "__main__":
    sys.exit(main())
