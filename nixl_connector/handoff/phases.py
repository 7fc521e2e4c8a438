"""Each record of a hand-off has a phase, which only the record changes, and only as its table allows."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import TypeVar

_Phase = TypeVar("_Phase", bound=Enum)


class IllegalMove(RuntimeError):
    """A bug of ours: no request and no peer can cause one."""


def move(moves: Mapping[_Phase, Collection[_Phase]], phase: _Phase, to: _Phase) -> _Phase:
    """Returns `to` if the table leads there from `phase`. Staying in a phase is a move like any other."""
    if to not in moves[phase]:
        raise IllegalMove(f"{phase} cannot become {to}")
    return to
