"""A whole gateway in memory, for testing plugins and agents."""

import asyncio
import time
import uuid
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

from chatspan.core import Gateway
from chatspan.sdk import Address, Agent, Channel, Chat, Context, Hook, InboundEvent, Inbox, Part, Plugin, Sender, hooks

from .model import FakeModel

OWNER = "owner"


class Sent(NamedTuple):
    to: Address
    part: Part


class Fired(NamedTuple):
    """A hook as its first handler saw it."""

    name: str
    event: Any
    ctx: Context


class MemoryChannel(Channel):
    """Carries text, buttons and files, and keeps what it is sent."""

    name = "test"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.sent: list[Sent] = []

    async def receive(self, inbox: Inbox) -> None:
        inbox.alive()
        await asyncio.Event().wait()

    async def send(self, to: Address, part: Part) -> str:
        self.sent.append(Sent(to, part))
        return f"sent-{len(self.sent)}"

    async def send_buttons(self, to: Address, part: Part) -> str:
        return await self.send(to, part)  # not an alias, so that a subclass need only change `send`

    async def send_files(self, to: Address, part: Part) -> str:
        return await self.send(to, part)

    async def open_direct_chat(self, sender_id: str) -> str:
        return sender_id


class Harness:
    """`async with Harness(plugin) as bot`, then `await bot.say(...)`.

    Without an `agent`, the built-in one runs on `bot.model`, which echoes unless it is scripted. Everyone is
    admitted, and "owner" is the owner; `channel` is a `MemoryChannel`, or changes to its settings. `config`
    takes the keys of `chatspan.toml`.
    """

    def __init__(
        self,
        *plugins: Plugin[Any],
        agent: Agent | None = None,
        config: Mapping[str, Any] | None = None,
        channel: MemoryChannel | Mapping[str, Any] | None = None,
        store: str | Path = ":memory:",
    ) -> None:
        if not isinstance(channel, MemoryChannel | Mapping | None):
            raise TypeError(
                "`channel` is a MemoryChannel or its settings. To play another adapter's sender, "
                "pass say() a Sender(...).extend(fields); to run the adapter itself, use a Gateway."
            )
        defaults = {"dm_policy": "open", "group_policy": "open", "owners": [OWNER], "messages_per_minute": 0}
        self.channel = (
            channel if isinstance(channel, MemoryChannel) else MemoryChannel(**{**defaults, **(channel or {})})
        )
        self.model = FakeModel()
        self.hooks: list[Fired] = []
        self._plugins, self._agent, self._config, self._store = plugins, agent, dict(config or {}), store
        self._skipped: float | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.model)
            self.gateway = self._build()
            await self.gateway.__aenter__()
            stack.push_async_callback(lambda: self.gateway.__aexit__())  # `restart` replaces the gateway
            await self.settled()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    @property
    def replies(self) -> list[str]:
        """The plain text of all that was sent, to anyone."""
        return [sent.part.text for sent in self.channel.sent]

    def fired(self, hook: Hook[Any, Any] | str) -> list[Fired]:
        name = hooks.find(hook).name if isinstance(hook, str) else hook.name
        return [fired for fired in self.hooks if fired.name == name]

    async def say(
        self, text: str, sender: Sender | str = "user", chat: Chat | str | None = None, **fields: Any
    ) -> list[str]:
        """Send a message, wait until all is done or waiting for an approver, and return what was sent meanwhile.

        Without a `chat` it is a direct message; a string names a group. `fields` are those of `InboundEvent`.
        """
        before = len(self.channel.sent)
        await self.put(text, sender, chat, **fields)
        await self.settled()
        return [sent.part.text for sent in self.channel.sent[before:]]

    async def put(
        self, text: str, sender: Sender | str = "user", chat: Chat | str | None = None, **fields: Any
    ) -> None:
        """Like `say`, but return as soon as the message is stored."""
        sender = Sender(sender) if isinstance(sender, str) else sender
        chat = Chat(chat, "group") if isinstance(chat, str) else chat or Chat(sender.id, "direct")
        fields = {"message_id": uuid.uuid4().hex, "addressed": True, **fields}
        inbox = self.gateway.runtime.accounts[self.channel.account_id].inbox
        await inbox.put(InboundEvent(sender=sender, chat=chat, content=text, **fields))

    async def press(self, label: str, sender: Sender | str = "user", chat: Chat | str | None = None) -> list[str]:
        """Press the latest button with this label."""
        tokens = [key.token for _, part in self.channel.sent for row in part.keys for key in row if key.label == label]
        if not tokens or not tokens[-1]:
            raise LookupError(f"no button that can be pressed is labelled {label!r}")
        return await self.say(tokens[-1], sender, chat, kind="action", event_id=uuid.uuid4().hex)

    async def settled(self, timeout: float = 20) -> None:
        async with asyncio.timeout(timeout):
            await self.gateway.runtime.settled()

    async def advance(self, seconds: float, *, settle: bool = True) -> None:
        """Move the process's clocks forward, until the harness closes, and let whatever is due happen."""
        if self._skipped is None:
            self._skipped = 0.0
            for name in ("time", "monotonic"):
                real = getattr(time, name)
                self._stack.enter_context(mock.patch.object(time, name, lambda real=real: real() + self._skipped))
        self._skipped += seconds
        await asyncio.sleep(0.01)  # one round of the loop's timers
        if settle:
            await self.settled()

    async def restart(self) -> None:
        """Stop the gateway and start another. To keep its state, give the harness a `store` file."""
        await self.gateway.__aexit__()
        self.gateway = self._build()
        await self.gateway.__aenter__()
        await self.settled()

    def _build(self) -> Gateway:
        config = self._config
        provider = {"base_url": self.model.base_url, "retries": 0}
        providers = {name: provider | each for name, each in {"default": {}, **config.get("providers", {})}.items()}
        agents = {
            name: each if "entry" in each else {"model": "test-model", **each}
            for name, each in {"default": {}, **config.get("agents", {})}.items()
        }
        limits = {"shutdown_seconds": 0.2, **config.get("limits", {})}
        config = config | {"providers": providers, "agents": agents, "limits": limits}
        return Gateway(
            self._agent, [self.channel], [self._recorder(), *self._plugins], config=config, store=self._store
        )

    def _recorder(self) -> Plugin[Any]:
        recorder = Plugin("harness")
        for name in hooks.CATALOG:

            async def record(event: object, ctx: Context, name: str = name) -> None:
                self.hooks.append(Fired(name, event, ctx))

            recorder.on(name, priority=1 << 30, streaming=True)(record)
        return recorder
