"""What a worker agent leaves behind. tests/with_nixl/cuda has the same for device memory."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest

from nixl_connector.values import MIB
from tests.with_nixl.processes import spec


@pytest.mark.slow
def test_stopping_frees_the_slots_without_the_collector(engine_here):
    arrays, empty = [], np.empty

    def remember(*args):
        arrays.append(weakref.ref(array := empty(*args)))
        return array

    with mock.patch.object(np, "empty", remember):
        engine = engine_here(spec(receives=True))
    (slots,) = [array for array in arrays if array() is not None and array().nbytes > MIB // 2]
    gc.freeze()
    try:
        engine.stop()
        assert slots() is None
    finally:
        gc.unfreeze()
