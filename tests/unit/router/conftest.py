import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from nixl_connector.router import dispatch, fleet, health
from tests.unit.router.mocks import RoutedMocks, eventually


@pytest.fixture
def routed(monkeypatch, caplog):
    """Also checks, after each test, that every leg was closed and nothing raised unseen."""
    monkeypatch.setattr(health, "PROBE_INTERVAL_S", 0.05)
    monkeypatch.setattr(fleet, "RELIST_INTERVAL_S", 0.05)
    monkeypatch.setattr(dispatch, "PREFILL_LINGER_S", 0.2)
    routed = RoutedMocks()
    try:
        yield routed
        eventually(lambda: routed.legs_in_flight() == 0)
    finally:
        routed.close()
    gc.collect(1)
    assert not routed.loop_errors
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
