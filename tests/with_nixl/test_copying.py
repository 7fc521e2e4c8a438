"""Gathering, scattering and checksums, in host memory and, where there is a GPU, in its memory too."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from nixl_connector.layout.extents import Extents, Tile
from nixl_connector.transport.worker import copying
from nixl_connector.transport.worker.copying import checksum_weights, gather, scatter, zero
from tests.unit.layout.reference import random_extents

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
REGION_BYTES = 1 << 15

if "cuda" not in DEVICES:  # A skip would fail --complete, which has to pass without a GPU.
    warnings.warn("There is no GPU, so the copies are not tested in CUDA memory.", stacklevel=1)


def noise(seed, nbytes, device="cpu"):
    return torch.tensor(np.frombuffer(random.Random(seed).randbytes(nbytes), np.uint8), device=device)


def checksum(data):
    return copying.checksum(data, checksum_weights(data.device))


@pytest.fixture(params=[False, True], ids=["usual", "deterministic"])
def algorithms(request):
    # The public function imports torch's compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(request.param)
    yield
    torch._C._set_deterministic_algorithms(False)


def one_run(nbytes):
    return Extents((Tile(np.array([0]), np.array([0]), (), nbytes),))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(100))
def test_copies_touch_the_stream_and_nothing_else(seed, device, algorithms):
    rng = random.Random(seed)
    extents, places = random_extents(rng, REGION_BYTES)
    if seed % 3 == 0:
        start, end = sorted(rng.choices(range(len(places) + 1), k=2))
        extents, places = extents.slice(start, end), places[start:end]
    stream = torch.tensor([region * REGION_BYTES + offset for region, offset in places], dtype=torch.int64)
    skew, buffer_skew = rng.choices([0, 0, 0, 1, 4], k=2)
    cache = noise(seed, skew + 2 * REGION_BYTES, device)[skew:]
    regions, expected = cache.chunk(2), cache.clone()

    out = cache.new_full((buffer_skew + len(places) + 16,), 7)[buffer_skew:]
    gather(regions, extents, out)
    assert out.tolist() == expected[stream].tolist() + [7] * 16

    data = noise(seed + 1, buffer_skew + len(places), device)[buffer_skew:]
    scatter(regions, extents, data)
    expected[stream] = data
    assert torch.equal(cache, expected)

    zero(regions, extents)
    expected[stream] = 0
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_bytes_that_spell_odd_floats_are_not_changed(device):
    signalling_nan, negative_zero, denormal = 0x7FF0000000000001, -(1 << 63), 1
    data = torch.tensor([signalling_nan, negative_zero, denormal] * 22, device=device).view(torch.uint8)
    extents = Extents((Tile(np.array([0]), np.array([0]), ((32, len(data) // 16),), 16),))
    cache, out = data.new_zeros(2 * len(data)), torch.zeros_like(data)
    scatter([cache], extents, data)
    gather([cache], extents, out)
    assert torch.equal(out, data)


@pytest.mark.parametrize("copy", [gather, scatter])
def test_a_short_buffer_is_rejected(copy):
    with pytest.raises(ValueError, match="63 bytes"):
        copy([noise(0, 64)], one_run(64), noise(1, 63))


def test_copies_start_no_threads_and_leave_the_setting_alone():
    cache, buffer = noise(0, 1 << 22), noise(1, 1 << 22)

    def copy():
        setting, threads = torch.get_num_threads(), psutil.Process().threads()
        gather([cache], one_run(len(cache)), buffer)
        scatter([cache], one_run(len(cache)), buffer)
        zero([cache], one_run(len(cache)))
        checksum(buffer)
        assert {t.id for t in psutil.Process().threads()} <= {t.id for t in threads}
        assert torch.get_num_threads() == setting

    # OpenMP keeps a team for each calling thread, so only a new thread shows whether one starts.
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(copy).result()


@pytest.mark.parametrize("device", DEVICES)
def test_the_checksum_is_fixed_because_peers_compare_it(device):
    assert checksum(noise(0, 1_200_003, device)).item() == 547846921076170468


@pytest.mark.parametrize("nbytes", [0, 1, 6, 4096])
def test_the_checksum_ignores_alignment(nbytes):
    data = noise(0, nbytes + 1)[1:]
    assert checksum(data) == checksum(data.clone())


def test_the_checksum_notices_changed_moved_and_missing_bytes():
    data = noise(0, 1 << 20)
    variants = [data, data[:-1], torch.cat((data, data.new_zeros(1)))]
    variants += [data.view(-1, 2, size).flip(1).flatten() for size in (1, 4, 256, 1 << 19)]
    for flipped in [0], [len(data) - 1], [3, 7], [7, 15], [7, 7 + (1 << 19)]:
        variants.append(data.clone())
        variants[-1][flipped] ^= 0x80
    assert len({checksum(variant).item() for variant in variants}) == len(variants)
