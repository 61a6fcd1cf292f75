"""The gateway. It is imported on first use, so that `chatspan --help` stays quick."""

from typing import TYPE_CHECKING

__all__ = ["Gateway"]

if TYPE_CHECKING:
    from .gateway import Gateway
else:

    def __getattr__(name: str) -> type:
        if name != "Gateway":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .gateway import Gateway

        return Gateway
