"""A value that a reload replaces."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Current(Generic[T]):
    """Only the reload assigns to `value`. It does so for all of them at once, with no wait in between.

    Read `value` at each use to follow reloads. Work that must see one version throughout keeps what it first read.
    """

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value
