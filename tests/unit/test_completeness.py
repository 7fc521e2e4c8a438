"""The guard in conftest.py, which keeps CI from passing on less than the whole suite."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PLAIN = "import pytest\ndef test_plain(): pass\n"
ENGINES = PLAIN + "@pytest.mark.engines\ndef test_engines(): pass\n"
WORKERS = ["-p", "xdist.plugin", "--numprocesses=2"]


@pytest.mark.parametrize(
    ("files", "options", "complete"),
    [
        ([ENGINES], [], True),
        ([PLAIN], [], False),
        ([ENGINES, "import pytest\ndef test_skips(): pytest.skip()"], [], False),
        ([ENGINES, "import pytest\npytest.importorskip('absent_module')"], [], False),
        ([ENGINES], ["-m", "engines"], False),
        ([ENGINES], WORKERS, True),
        ([PLAIN], WORKERS, False),
        ([ENGINES], [*WORKERS, "-m", "engines"], False),
    ],
)
def test_only_a_complete_run_passes(tmp_path, files, options, complete):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    for index, source in enumerate(files):
        (tmp_path / f"test_{index}.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--complete", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "INCOMPLETE" in result.stdout) == ((0, False) if complete else (1, True))
