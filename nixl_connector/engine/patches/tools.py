"""Installs the patches of table.py, and checks at start-up that vLLM has what they need."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from nixl_connector.engine.patches.release import unsupported
from nixl_connector.engine.patches.table import Patch, Wraps
from nixl_connector.engine.vllm_types import SET_LATER
from nixl_connector.errors import SetupError
from nixl_connector.log import log

T = TypeVar("T")


@contextmanager
def installing(patch: Patch) -> Iterator[None]:
    """Lets the patch's row decide what a failed check in this block does: stop start-up, or end the block."""
    try:
        yield
    except SetupError as error:
        if patch.value.need == "required":
            raise
        if patch.value.need == "speed":
            log.warning("Hand-offs work, but the engine does not %s: %s", patch.value.purpose, error)


def caller(patch: Patch, is_wanted: Callable[[Any], bool]) -> Any:
    """The nearest `self` on the call stack that fits. None if there is none and the patch can do without."""
    with installing(patch):
        frame = inspect.currentframe()
        while frame is not None:
            if (owner := frame.f_locals.get("self")) is not None and is_wanted(owner):
                return owner
            frame = frame.f_back
        raise unsupported(
            f"vLLM's {patch.value.targets} was not found among the connector's callers, "
            f"so it cannot {patch.value.purpose}"
        )


def wrap(patch: Patch, owner: object, **wrappers: Callable[..., Any]) -> None:
    """For each `method=wrapper`, has `wrapper(original, ...)` take the calls of that method of `owner`.

    A wrapper names the first few parameters as vLLM does, and passes on `*args` and `**kwargs`. So there
    may be more: Ray adds one to every method of an actor, which an engine core can be.
    """
    listed = [target.partition(".")[2] for target in patch.value.targets.split(", ")]
    with installing(patch):
        for method, wrapper in wrappers.items():
            if not (isinstance(patch.value, Wraps) and any(fnmatchcase(method, name) for name in listed)):
                raise ValueError(f"The row of {patch} does not say that it wraps {method}.")
            require(owner, method)
            original = getattr(owner, method)
            wrapped = functools.partial(wrapper, original)
            if changed := _changed_parameter(wrapped, original):
                raise _unlike_expected(owner, f"has a {method} that does not take {changed} as it used to")
            # vLLM reads the signature of some methods to decode their arguments.
            setattr(owner, method, functools.update_wrapper(wrapped, original))


def _changed_parameter(wrapped: Callable[..., Any], original: Callable[..., Any]) -> str | None:
    """The first of the wrapper's named parameters that has another name or default in the original."""
    theirs = iter(inspect.signature(original).parameters.values())
    for our in inspect.signature(wrapped).parameters.values():
        their = next(theirs, None)
        if our.kind is our.VAR_POSITIONAL or (their and their.kind is their.VAR_POSITIONAL):
            break
        if their is None or (their.name, their.default) != (our.name, our.default):
            return our.name
    return None


def checked(owner: Any, protocol: Callable[..., T]) -> T:
    """Checks that `owner` has every member that the protocol declares, and returns it with that type."""
    for name, hint in inspect.get_annotations(protocol).items():
        is_set_later = SET_LATER in getattr(hint, "__metadata__", ())
        if not (is_set_later and _has_code_that_uses(type(owner), name)):
            require(owner, name)
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and not name.startswith("__"):
            arguments = inspect.getfullargspec(method).args[1:]
            require(owner, f"{name}({', '.join(arguments)})")
    typed: T = owner
    return typed


def require(owner: object, *uses: str) -> None:
    """Checks each use: an attribute, a dataclass's field, or a call as we make it, like `touch(blocks)`."""
    for use in uses:
        name, is_call, arguments = use.removesuffix(")").partition("(")
        is_field = name in getattr(owner, "__dataclass_fields__", ())
        # The class comes first, as a property of an object that is still being built cannot be read.
        if not (is_field or hasattr(type(owner), name) or hasattr(owner, name)):
            raise _unlike_expected(owner, f"has no {name}")
        if is_call:
            try:
                inspect.signature(getattr(owner, name)).bind(*filter(None, arguments.split(",")))
            except TypeError as error:
                raise _unlike_expected(owner, f"cannot be called as {use}: {error}") from error


def _has_code_that_uses(owner: type, attribute: str) -> bool:
    methods = (member for cls in owner.__mro__ for member in vars(cls).values())
    return any(inspect.isfunction(method) and attribute in method.__code__.co_names for method in methods)


def _unlike_expected(owner: object, problem: str) -> SetupError:
    return unsupported(f"vLLM's {getattr(owner, '__name__', type(owner).__name__)} {problem}")
