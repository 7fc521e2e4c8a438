"""Gathering, scattering and checksums, in host memory and, where there is a GPU, in its memory too."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from nixl_connector.layout.bundles import SOURCE, TARGET
from nixl_connector.layout.extents import Extents, Tile
from nixl_connector.layout.geometry import Incompatible
from nixl_connector.layout.planner import pair
from nixl_connector.testing.shapes import build
from nixl_connector.transport.worker.checksums import Checksums
from nixl_connector.transport.worker.copier import Copier
from nixl_connector.transport.worker.copying import gather, scatter, zero
from tests.support.lanes import in_table, split
from tests.unit.layout.reference import addresses, random_deployments, random_extents, random_model

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
REGION_BYTES = 1 << 15

if "cuda" not in DEVICES:  # A skip would fail --complete, which has to pass without a GPU.
    warnings.warn("There is no GPU, so the copies are not tested in CUDA memory.", stacklevel=1)


def noise(seed, nbytes, device="cpu"):
    return torch.tensor(np.frombuffer(random.Random(seed).randbytes(nbytes), np.uint8), device=device)


def checksum(data):
    found = Checksums(data.device).of(data)
    if data.is_cuda:
        torch.cuda.synchronize()
    return int(found)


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
@pytest.mark.parametrize("seed", range(40))
def test_a_part_is_copied_from_and_to_its_own_extents(seed, device):
    rng, lanes = random.Random(seed), ()
    while not lanes:
        model = random_model(rng)
        ranks = [build(model, deployment) for deployment in random_deployments(rng, model)]
        with suppress(Incompatible):
            lanes = pair(*ranks)
    lane, side = rng.choice(lanes), rng.choice((SOURCE, TARGET))
    geometry = ranks[side][lane.target_rank if side == TARGET else lane.source_rank]
    tokens = lane.span(0, 40)
    regions = [noise(seed, nbytes, device) for nbytes in geometry.region_bytes]
    copier, table = Copier(regions), rng.sample(range(geometry.num_blocks), geometry.num_blocks)
    for part in split(lane, *tokens, rng.choice([1001, 4096, 1 << 20])):
        cut = in_table(lane, side, lane.whole(*tokens), table).cut(part)
        region, offset = addresses(cut.extents().runs())
        stream = torch.tensor(np.cumsum([0, *geometry.region_bytes])[region] + offset, device=device)
        expected, slots = torch.cat(regions), noise(1, 48 + part.nbytes // 16 * 16, device)
        copier.gather(cut, slots, 32)
        assert torch.equal(slots[32 : 32 + part.nbytes], expected[stream])
        put = copier.plan_scatter(cut, slots, 32)
        expected[stream] = slots[32 : 32 + part.nbytes] = noise(2, part.nbytes, device)
        put()
        assert torch.equal(torch.cat(regions), expected)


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
    assert checksum(noise(0, 1_200_003, device)) == 547846921076170468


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
    assert len({checksum(variant) for variant in variants}) == len(variants)
