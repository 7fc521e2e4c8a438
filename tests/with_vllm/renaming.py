"""Makes the installed vLLM into one that has renamed something, and still works by itself."""

import inspect
from types import CodeType


def rename(monkeypatch, cls, old, new=None):
    """Renames an attribute or a method in a class, its bases and all their code."""
    new = new or f"{old}_v2"

    def renamed(code):
        return code.replace(
            co_names=tuple(new if name == old else name for name in code.co_names),
            co_consts=tuple(renamed(one) if isinstance(one, CodeType) else one for one in code.co_consts),
        )

    for base in cls.__mro__:
        for member in vars(base).values():
            function = inspect.unwrap(member.fget if isinstance(member, property) else member)
            if inspect.isfunction(function):
                monkeypatch.setattr(function, "__code__", renamed(function.__code__))
        if old in vars(base):
            monkeypatch.setattr(base, new, vars(base)[old], raising=False)
            monkeypatch.delattr(base, old)
    if old in getattr(cls, "__dataclass_fields__", ()):
        monkeypatch.delitem(cls.__dataclass_fields__, old)
