"""Finding the type that a subclass has annotated its `settings` with."""

from typing import Any, get_type_hints


def settings_annotation(cls: type) -> Any:
    """The nearest annotation of `settings` among the class and its bases, or `None`."""
    owner = next((base for base in cls.__mro__ if "settings" in getattr(base, "__annotations__", ())), None)
    if owner is None:
        return None
    # Only this one annotation is resolved, since others may name imports made for type checkers.
    alone = type("alone", (), {"__annotations__": {"settings": owner.__annotations__["settings"]}})
    alone.__module__ = owner.__module__
    return get_type_hints(alone, localns=dict(vars(owner)))["settings"]
