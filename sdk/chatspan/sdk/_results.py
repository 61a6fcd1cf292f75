"""What a handler may return."""

from typing import TYPE_CHECKING, Any, Literal

from ._record import Record
from ._reply import Reply

Decision = Literal["allow-once", "allow-always", "deny"]
Resolution = Literal["allow-once", "allow-always", "deny", "timeout", "cancelled"]

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable

    _OnResolution = Callable[[Resolution], Awaitable[None] | None] | None
else:
    _OnResolution = Any  # msgspec resolves this annotation, and cannot decode a callable.


class Handled(Record):
    """Ends a claim hook's chain. With no `reply`, nothing is said."""

    reply: Reply | None = None


class Block(Record):
    """Refuses the action. The user or the model reads `message`; only the operator can see `reason`."""

    reason: str
    message: str | None = None


class Cancel(Record):
    """Suppresses a send. `metadata` (at most 8 KiB of JSON) is reported with the reason."""

    reason: str = "cancelled"
    metadata: dict[str, Any] | None = None


class UseModel(Record):
    """Chooses the provider or the model for this run."""

    provider: str | None = None
    model: str | None = None


class AddContext(Record):
    """Text before or after the prompt, for this run only: history does not keep it."""

    prepend: str | None = None
    append: str | None = None


class EditPrompt(Record):
    """Replaces the system prompt, or adds text before or after it, for this run."""

    system_prompt: str | None = None
    prepend_system: str | None = None
    append_system: str | None = None


class Revise(Record):
    """Asks for another pass, at most `max_attempts` times for one key, and three times in all."""

    reason: str
    instruction: str | None = None
    idempotency_key: str | None = None
    max_attempts: int = 1


class Finalize(Record):
    """Accepts the answer, whatever other handlers ask."""

    reason: str | None = None


class RequireApproval(Record):
    """Pauses the run until an approver decides. The gateway sets `plugin_id`."""

    title: str
    description: str = ""
    severity: Literal["info", "warning", "critical"] = "warning"
    timeout_ms: int = 120_000
    timeout_behavior: Literal["allow", "deny"] = "deny"
    allowed_decisions: tuple[Decision, ...] = ("allow-once", "allow-always", "deny")
    on_resolution: _OnResolution = None
    plugin_id: str | None = None


class Findings(Record):
    """What a look at a staged install turned up. It is shown to the operator, and blocks nothing."""

    messages: tuple[str, ...]
    severity: Literal["info", "warning", "critical"] = "warning"
