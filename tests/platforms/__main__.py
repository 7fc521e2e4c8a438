"""Runs one platform's tests, cut off from the host: `python -m tests.platforms NAME [PYTEST ARGUMENTS]`."""

import os
import sys
from pathlib import Path

from tests.support import models

HERE = Path(__file__).parent
NAMES = sorted(path.parent.name for path in HERE.glob("*/requirements.txt"))

if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
    sys.exit(f"usage: python -m tests.platforms {'|'.join(NAMES)} [PYTEST ARGUMENTS]")

# No hub can be reached from there.
models.download(models.TOKENIZER, *models.TOKENIZER_FILES)
models.download(models.PROCESSOR, "config.json", *models.TOKENIZER_FILES, *models.PROCESSOR_FILES)
command = [HERE / "isolated", sys.executable, "-m", "pytest", HERE / sys.argv[1], *sys.argv[2:]]
os.execve(command[0], command, os.environ | {"HF_HUB_OFFLINE": "1"})
