import itertools
import logging
from contextlib import ExitStack

import pytest

from nixl_connector.testing.model_less.engine import ModelLessEngine
from tests.with_nixl.processes import OVER_TCP, TRUST, Process


@pytest.fixture
def process(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:
        yield lambda host=None: stack.enter_context(Process(tmp_path / f"{next(numbers)}.log", host))


@pytest.fixture
def engine_here(monkeypatch, caplog):
    """Starts model-less engines in the test's own process, where their insides can be seen."""

    def start(spec):
        engine = ModelLessEngine(spec, TRUST, lambda: None)
        stack.callback(engine.stop)
        return engine

    for name, value in OVER_TCP.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        yield start
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
