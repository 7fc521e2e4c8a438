"""`python -m nixl_connector` is the `nixl-connector` command, for when that is not on PATH."""

import sys

from nixl_connector.cli import main

if __name__ == "__main__":
    sys.exit(main())
