"""Finding the type that a subclass has annotated its `settings` with."""

from typing import Any, get_type_hints


def settings_annotation(cls: type) -> Any:
    """The nearest annotation of `settings` among the class and its bases, or `None`."""
    owner = next((base for base in cls.__mro__ if "settings" in getattr(base, "__annotations__", ())), None)
    if owner is None:
        return None
    # Only this one annotation is resolved, since others may name imports made for type checkers.
    stand_in = type("stand_in", (), {"__annotations__": {"settings": owner.__annotations__["settings"]}})
    stand_in.__module__ = owner.__module__
    return get_type_hints(stand_in, localns=dict(vars(owner)))["settings"]
