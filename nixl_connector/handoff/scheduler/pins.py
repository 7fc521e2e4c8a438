"""The one thing that the save set and the recv set need of an engine's block pool."""

from collections.abc import Sequence
from typing import Protocol


class Pins(Protocol):
    """Counted references to cache blocks. A pinned block is not reused, whatever becomes of its request."""

    def pin(self, blocks: Sequence[int]) -> None: ...

    def unpin(self, blocks: Sequence[int]) -> None: ...
