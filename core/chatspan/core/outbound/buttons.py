"""Buttons. What a press means stays in the store; the platform carries only a random token."""

import logging
import secrets
from collections.abc import Sequence

import msgspec

from chatspan.core.base import clock
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.sdk import Address, Button, Context, Key, Presentation, Suppression, nearest

log = logging.getLogger("chatspan")

MAX_BUTTONS = 100
MAX_VALUE_CHARS = 4096
APPROVE = "/approve "
"""An approval's button carries the command itself, which only an approver can give, pressed or typed."""

_ADD = """INSERT INTO buttons (token, account_id, chat_id, action, value, created_at, session_key)
    VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_FIND = "SELECT action, value FROM buttons WHERE token = ? AND account_id = ? AND chat_id = ?"


def register(
    scope: Scope, ctx: Context, to: Address, presentation: Presentation, commit: Commit, refusals: list[Suppression]
) -> tuple[list[Key], list[str]]:
    """The buttons that can be sent, and a line of text for each that cannot."""
    keys = []
    notes = []

    def refuse(what: str, why: object) -> None:
        log.warning("A button was left out of a reply to %s:%s: %s", to.account_id, to.chat_id, why)
        refusals.append(Suppression("refused_button", ctx.plugin_id or "", str(why)))
        notes.append(f"[{what} could not be shown]")

    for button in presentation.buttons[:MAX_BUTTONS]:
        try:
            keys.append(_register_one(scope, ctx, to, button, commit))
        except ValueError as error:
            refuse(f'The button "{button.label}"' if button.label.strip() else "A button", error)
    if len(presentation.buttons) > MAX_BUTTONS:
        refuse("Further buttons", f"a reply holds at most {MAX_BUTTONS} buttons")
    return keys, notes


def _register_one(scope: Scope, ctx: Context, to: Address, button: Button, commit: Commit) -> Key:
    if not button.label.strip() or bool(button.action) == bool(button.url):
        raise ValueError("a button needs a label, and either an action or a url")
    if len(button.value) > MAX_VALUE_CHARS:
        raise ValueError(f"a button's value holds at most {MAX_VALUE_CHARS} characters")
    token = button.action
    if token and not token.startswith(APPROVE):
        action = _qualified(token, ctx.plugin_id, list(scope.registry.actions))
        token = secrets.token_hex(8)
        value = msgspec.json.encode(button.value)
        commit.add(_ADD, token, to.account_id, to.chat_id, action, value, clock.stamp(), ctx.session_key)
    return Key(button.label, token, button.url)


async def look_up(store: Store, token: str, at: Address) -> tuple[str, str] | None:
    """The action and value of a button that was really sent to this chat."""
    rows = await store.query(_FIND, token, at.account_id, at.chat_id) if token.isalnum() else []
    return (rows[0][0], msgspec.json.decode(rows[0][1])) if rows else None


def as_text(keys: Sequence[Key]) -> list[str]:
    """For a channel without buttons: a line for each, with the link or the command that does the same."""
    return [f"{key.label}: {_typed_form(key)}" for key in keys]


def _typed_form(key: Key) -> str:
    if key.url:
        return key.url
    if key.token and key.token.startswith(APPROVE):
        return key.token
    return f"/press {key.token}"


def _qualified(action: str, plugin_id: str | None, known: list[str]) -> str:
    """The action's full name, `plugin:action`. A short name means the sender's own, or else the only such action."""
    for name in (action, f"{plugin_id}:{action}"):
        if name in known:
            return name
    matches = [name for name in known if name.endswith(f":{action}")]
    if len(matches) != 1:
        raise ValueError(
            f'a button names the action "{action}", which is not that of one plugin. {nearest(action, known)}'
        )
    return matches[0]
