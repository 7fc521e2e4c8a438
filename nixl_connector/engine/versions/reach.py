"""The tools for going where vLLM has no hook. A missing target stops start-up, and not some later step."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from nixl_connector.handoff.errors import SetupError


def caller(is_wanted: Callable[[Any], bool]) -> Any:
    """The nearest object on the call stack that fits. vLLM gives a connector no reference to its owners."""
    frame = inspect.currentframe()
    while frame is not None:
        if (owner := frame.f_locals.get("self")) is not None and is_wanted(owner):
            return owner
        frame = frame.f_back
    return None


def require(owner: Any, what: str, *attributes: str) -> None:
    if missing := [name for name in attributes if not hasattr(owner, name)]:
        raise SetupError(f"vLLM's {what} has no {missing[0]}. This connector supports vLLM 0.32 to 0.35.")


def wrap(owner: Any, what: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` take the calls of a method. It changes one object, never a class."""
    require(owner, what, method)
    original = getattr(owner, method)
    # vLLM reads the signature of some methods to decode their arguments.
    setattr(owner, method, functools.update_wrapper(functools.partial(wrapper, original), original))
