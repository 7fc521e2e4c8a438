"""Whether a replay's figures can be trusted. Each check raises a RemoteError if not. No I/O."""

from collections.abc import Sequence

from nixl_connector.tools.bench.engines.answers import logprob_gap
from nixl_connector.tools.bench.engines.deployment import Json
from nixl_connector.tools.bench.fleet.records import Replay
from nixl_connector.tools.rpc import RemoteError


def check_handed_off(replay: Replay) -> None:
    if not replay.tokens.handed_off:
        raise RemoteError(f"behind {replay.router}, D loaded no tokens")


def check_shared(on: Replay, off: Replay) -> None:
    """Peers have nothing to give where the Ps compute the fewest tokens without them."""
    if not on.tokens.from_peers and off.tokens.computed_on_p > off.fewest_tokens:
        raise RemoteError(
            f"behind {on.router}, no tokens were loaded from peers (declined: {on.tokens.declined or 0}). "
            "If the prefixes are too short to be worth loading, raise --requests or --id-tokens"
        )


def check_answers(router: str, on: Sequence[Json], off: Sequence[Json], tolerance: float) -> None:
    for number, pair in enumerate(zip(on, off, strict=True), start=1):
        if (gap := logprob_gap(*pair)) > tolerance:
            raise RemoteError(
                f"behind {router}, sharing changed the logprobs of request {number} by {gap:.3g}"
            )
