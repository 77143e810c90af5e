"""`python -m gradwatch`, which is also how torchrun starts it."""

import sys

from gradwatch.hosts.cli import main

if __name__ == "__main__":
    sys.exit(main())
