"""Times one contender's cells of one shape over one modelled link."""

from collections.abc import Iterator, Sequence

import msgspec

from nixl_connector.tools.bench.cells import CONTENDERS, OURS
from nixl_connector.tools.bench.fabric.cells import FabricCell
from nixl_connector.tools.bench.fabric.records import Dispatch, FabricOverlap, FabricTiming, Link, Wave
from nixl_connector.tools.bench.hosts import SPARE_BLOCKS, Hosts
from nixl_connector.values import MIB

# Its multiples spread evenly over a step, so that P's steps are in no fixed relation to D's.
GOLDEN_SHARE = 0.618
# 128k tokens. A peer may write only a share of a cache at once, so one that fits just its wave would mislead.
MIN_CACHE_BLOCKS = 8192


def time_cells(
    hosts: Hosts, contender: str, link: Link, cells: Sequence[FabricCell], repeats: int
) -> Iterator[FabricTiming]:
    num_blocks = max(MIN_CACHE_BLOCKS, *(cell.wave_blocks for cell in cells)) + SPARE_BLOCKS
    with hosts.process_here("fabric") as side:
        side.call("start", link.constants, CONTENDERS[contender].connector, cells[0].shape, num_blocks)
        for cell in cells:
            count = waves_of(cell, link, repeats)
            phases = [(number * GOLDEN_SHARE % 1, (number + 0.5) / count) for number in range(count)]
            waves = [msgspec.convert(side.call("hand_off", cell, *phase), Wave) for phase in phases]
            yield FabricTiming(link, cell, contender, waves)


def time_overlaps(hosts: Hosts, link: Link, cells: Sequence[FabricCell]) -> Iterator[FabricOverlap]:
    """Ours alone, with lone prompts."""
    num_blocks = max(MIN_CACHE_BLOCKS, *(cell.wave_blocks for cell in cells)) + SPARE_BLOCKS
    with hosts.process_here("fabric") as side:
        side.call("start", link.constants, CONTENDERS[OURS].connector, cells[0].shape, num_blocks)
        for cell in cells:
            both = (
                msgspec.convert(side.call("dispatch", cell, at_once), Dispatch) for at_once in (False, True)
            )
            yield FabricOverlap(link, cell, *both)


def waves_of(cell: FabricCell, link: Link, at_least: int) -> int:
    """A short hand-off depends on where in a step it arrives. The count is the same for every contender."""
    slowness = link.constants.link_bytes_per_s / (1e9 * link.constants.gpu_link_gb_per_s)
    size_mib = cell.link_bytes * slowness / MIB
    return max(at_least, 8 if size_mib <= 512 else 3 if size_mib <= 4096 else 1)
