"""Who speaks and where, with the typed fields that adapters and plugins add to both."""

import logging
import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from ._record import Record

log = logging.getLogger("chatspan")

OpaqueId = Annotated[str, msgspec.Meta(min_length=1, max_length=512, pattern=r"^[^\x00]*$")]
ChatKind = Literal["direct", "group", "channel"]


class ForModel:
    """Marks an extension field as one that the model is told: `tier: Annotated[str, ForModel]`."""


def _is_for_model(field: FieldInfo) -> bool:
    # In `Annotated[str, ForModel] | None` the mark is on a member of the union.
    inner = [mark for member in get_args(field.annotation) for mark in getattr(member, "__metadata__", ())]
    return any(mark is ForModel or isinstance(mark, ForModel) for mark in (*field.metadata, *inner))


class ExtensionFields(BaseModel):
    """The common part of `SenderFields` and `ChatFields`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    extension_key: ClassVar[str]
    _for_model: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, *, key: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if key is not None and re.fullmatch(r"[\w-]+", key):
            cls.extension_key = key
        elif key is not None or (cls.__module__ != __name__ and not hasattr(cls, "extension_key")):
            raise TypeError(
                f"{cls.__name__} needs a key of letters, digits, - and _: "
                f'class {cls.__name__}({cls.__bases__[0].__name__}, key="my_key")'
            )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls._for_model = tuple(name for name, field in cls.model_fields.items() if _is_for_model(field))

    @classmethod
    def _read(cls, holder: "Sender | Chat | None", kind: type) -> Self | None:
        if holder is not None and not isinstance(holder, kind):
            raise TypeError(f"{cls.__name__}.of takes ctx.{kind.__name__.lower()}, not a {type(holder).__name__}")
        stored = holder.extensions.get(cls.extension_key) if holder else None
        if stored is None:
            return None
        try:
            return cls.model_validate_json(msgspec.json.encode(stored), by_name=True, extra="ignore")
        except ValidationError as error:
            for problem in error.errors():
                field = ".".join(map(str, (cls.extension_key, *problem["loc"])))
                log.warning("The stored extension field %s does not fit %s: %s", field, cls.__name__, problem["msg"])
            return None


class SenderFields(ExtensionFields):
    """Typed fields for a sender: `class Billing(SenderFields, key="billing")`."""

    @classmethod
    def of(cls, sender: "Sender | None") -> Self | None:
        """The sender's fields; `None` if it has none, or if what is stored no longer fits (that is logged)."""
        return cls._read(sender, Sender)


class ChatFields(ExtensionFields):
    """Typed fields for a chat: `class Project(ChatFields, key="project")`."""

    @classmethod
    def of(cls, chat: "Chat | None") -> Self | None:
        """The chat's fields; `None` if it has none, or if what is stored no longer fits (that is logged)."""
        return cls._read(chat, Chat)


class Sender(Record):
    """Who wrote. `id` is the platform's permanent id, never a name that can change hands."""

    id: OpaqueId
    name: str | None = None
    username: str | None = None
    is_bot: bool = False
    roles: tuple[str, ...] = ()
    extensions: dict[str, dict[str, Any]] = {}
    for_model: tuple[str, ...] = ()
    """The extension fields that the model is told, as "key.field"."""

    def extend(self, fields: SenderFields) -> Self:
        """A copy that carries these fields."""
        return self.replace(**_with_fields(self, fields, SenderFields))


class Chat(Record):
    """`parent_ids` are the ids of what holds this chat, nearest first, such as a category and a server."""

    id: OpaqueId
    kind: ChatKind
    name: str | None = None
    parent_ids: tuple[str, ...] = ()
    extensions: dict[str, dict[str, Any]] = {}
    for_model: tuple[str, ...] = ()

    def extend(self, fields: ChatFields) -> Self:
        """A copy that carries these fields."""
        return self.replace(**_with_fields(self, fields, ChatFields))


def _with_fields(holder: Sender | Chat, fields: ExtensionFields, kind: type) -> dict[str, Any]:
    """The changes to a sender or a chat that add these fields."""
    if not isinstance(fields, kind):
        raise TypeError(f"{type(holder).__name__}.extend takes {kind.__name__}, not {type(fields).__name__}")
    key = fields.extension_key
    changes: dict[str, Any] = {"extensions": {**holder.extensions, key: fields.model_dump(mode="json")}}
    if fields._for_model:
        marked = (*holder.for_model, *(f"{key}.{name}" for name in fields._for_model))
        changes["for_model"] = tuple(dict.fromkeys(marked))
    return changes
