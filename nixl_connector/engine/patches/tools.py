"""The tools for going where vLLM has no hook. A missing target stops start-up, and not some later step."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nixl_connector.engine.patches.release import unsupported
from nixl_connector.errors import SetupError
from nixl_connector.log import log


def caller(is_wanted: Callable[[Any], bool]) -> Any:
    """The nearest object on the call stack that fits. vLLM gives a connector no reference to its owners."""
    frame = inspect.currentframe()
    while frame is not None:
        if (owner := frame.f_locals.get("self")) is not None and is_wanted(owner):
            return owner
        frame = frame.f_back
    return None


def require(owner: Any, what: str, *uses: str) -> None:
    """Each use is an attribute, a field of a dataclass, or a call as we make it, such as `touch(blocks)`."""
    if owner is None:
        raise unsupported(f"vLLM's {what} was not found among the connector's callers")
    for use in uses:
        name, is_call, arguments = use.removesuffix(")").partition("(")
        if not hasattr(owner, name) and name not in getattr(owner, "__dataclass_fields__", ()):
            raise unsupported(f"vLLM's {what} has no {name}")
        if is_call:
            try:
                inspect.signature(getattr(owner, name)).bind(*filter(None, arguments.split(",")))
            except TypeError as error:
                raise unsupported(f"vLLM's {what} cannot be called as {use}: {error}") from error


def require_later(owner: Any, what: str, attribute: str) -> None:
    """For an attribute that the owner, still being built, has yet to set: its class's code must use it."""
    methods = (member for cls in type(owner).__mro__ for member in vars(cls).values())
    if not any(inspect.isfunction(method) and attribute in method.__code__.co_names for method in methods):
        raise unsupported(f"vLLM's {what} has no {attribute}")


def wrap(owner: Any, what: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, ...)` take the calls of a method. It changes one object, never a class.

    The wrapper names the first few parameters as vLLM does, and passes on `*args` and `**kwargs`. So there
    may be more: Ray adds one to every method of an actor, which an engine core can be.
    """
    require(owner, what, method)
    original = getattr(owner, method)
    wrapped = functools.partial(wrapper, original)
    ours = inspect.signature(wrapped).parameters.values()
    theirs = iter(inspect.signature(original).parameters.values())
    for our in ours:
        their = next(theirs, None)
        if our.kind is our.VAR_POSITIONAL or (their and their.kind is their.VAR_POSITIONAL):
            break
        if their is None or (their.name, their.default) != (our.name, our.default):
            raise unsupported(f"vLLM's {what} has a {method} that does not take {our.name} as it used to")
    # vLLM reads the signature of some methods to decode their arguments.
    setattr(owner, method, functools.update_wrapper(wrapped, original))


@contextmanager
def only_for_speed(gain: str) -> Iterator[None]:
    """A target that is missing within this block costs the gain, and does not stop start-up."""
    try:
        yield
    except SetupError as error:
        log.warning("Hand-offs work, but the engine does not %s: %s", gain, error)
