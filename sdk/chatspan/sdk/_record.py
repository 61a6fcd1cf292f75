"""The base of every event, result and payload."""

from typing import TYPE_CHECKING, Any, Self, dataclass_transform

import msgspec


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class _Frozen:
    """Tells type checkers that subclasses inherit `frozen`, as they do when the code runs."""

    __slots__ = ()


class Record(_Frozen, msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """Frozen, typed and storable as JSON. It is checked where it enters the gateway, not when it is made."""

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self:
            """A copy with these fields changed."""

    else:
        # This is msgspec's own method, written in C. A wrapper in Python would slow down every hook call.
        replace = msgspec.Struct.__replace__
