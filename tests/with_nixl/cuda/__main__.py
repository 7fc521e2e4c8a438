"""`python -m tests.with_nixl.cuda conformance --device cuda` runs a command on the stand-in driver."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.with_nixl.cuda import driver

with tempfile.TemporaryDirectory() as folder:
    driver.build(Path(folder))
    command = [sys.executable, "-m", "nixl_connector", *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=os.environ | driver.environment(folder)).returncode)
