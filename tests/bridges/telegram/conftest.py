"""A fake Telegram, and a bridge that runs against it with or without a gateway."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import msgspec
import pytest

from chatspan.bridges.telegram import Telegram
from chatspan.sdk import InboundEvent
from chatspan.testing._server import Watched
from chatspan.testing.telegram import FakeTelegram
from support.gateway import running

SCALARS = {"Integer": int, "String": str, "Boolean": bool, "Float": float}


class ApiDescription:
    """Checks requests against the published description of the Bot API."""

    def __init__(self, folder):
        self.spec = json.loads((Path(folder) / "telegram-bot-api.json").read_text())

    def faults(self, requests):
        return [
            (request.method, request.params)
            for request in requests
            if not self._has_fields(self._without_attached(request), self.spec["methods"][request.method])
        ]

    def _without_attached(self, request):
        attached = {item["media"].removeprefix("attach://") for item in request.params.get("media", ())}
        return {key: value for key, value in request.params.items() if key not in attached}

    def _has_fields(self, value, described):
        fields = {field["name"]: field for field in described.get("fields", ())}
        return (
            isinstance(value, dict)
            and {name for name in fields if fields[name]["required"]} <= value.keys() <= fields.keys()
            and all(any(self._fits(value[name], kind) for kind in fields[name]["types"]) for name in value)
        )

    def _fits(self, value, kind):
        if kind.startswith("Array of "):
            return isinstance(value, list) and all(self._fits(item, kind[9:]) for item in value)
        if kind in SCALARS:
            return type(value) is SCALARS[kind]
        if kind == "InputFile":
            return isinstance(getattr(value, "data", None), bytes)
        described = self.spec["types"][kind]
        if "subtypes" in described:
            return any(self._fits(value, subtype) for subtype in described["subtypes"])
        return self._has_fields(value, described)


@pytest.fixture(scope="session")
def api_description():
    folder = os.environ.get("CHATSPAN_API_SPECS")
    return ApiDescription(folder) if folder else None


@pytest.fixture
async def tg(request, api_description):
    async with FakeTelegram(**getattr(request, "param", {})) as fake:
        yield fake
    if api_description:
        assert api_description.faults(fake.requests) == []


@pytest.fixture
def serve(tg, tmp_path):
    """Runs a gateway whose owner is 42 and which admits the group -1001, unpaced unless asked."""

    def serve(agent=None, *plugins, config=None, **settings):
        usual = {"owners": [42], "allow_chats": [-1001], "rate_limit": False}
        bridge = Telegram(**tg.channel_settings() | usual | settings)
        if not bridge.settings.rate_limit:
            bridge.limits = bridge.limits.replace(preview_seconds=0.01)
        return running(tmp_path, bridge, agent=agent, plugins=plugins, **config or {})

    return serve


class RecordingInbox(Watched):
    def __init__(self):
        super().__init__()
        self.events, self.aside, self.troubles, self.moves = [], [], [], []
        self.memory, self.routes = {}, {}
        self.polls = self.waiting = 0
        self.writable = asyncio.Event()
        self.writable.set()

    async def put(self, *events):
        stored = []
        for event in events:
            try:
                stored.append(msgspec.json.decode(msgspec.json.encode(event), type=InboundEvent))
            except (msgspec.ValidationError, UnicodeError) as error:
                self.set_aside(str(error))
        self.waiting += 1
        self.changed()
        await self.writable.wait()
        self._note(self.events, *stored)

    async def received(self, count=1):
        await self.until(lambda: len(self.events) >= count)
        return self.events

    async def remember(self, key, value):
        self.memory[key] = value

    async def recall(self):
        return self.memory

    async def chat_moved(self, old_id, new_id):
        self._note(self.moves, (old_id, new_id))

    def set_aside(self, reason, **_):
        self._note(self.aside, reason)

    def trouble(self, problem):
        self._note(self.troubles, problem)

    def alive(self, **_):
        self.polls += 1
        self.changed()

    @asynccontextmanager
    async def route(self, path, handler):
        self.routes[path] = handler
        yield

    def _note(self, records, *new):
        records += new
        self.changed()


@pytest.fixture
def inbox():
    return RecordingInbox()


@pytest.fixture
async def connect(tg, inbox):
    """Opens a bridge and, unless told otherwise, lets it receive into `inbox`."""

    async def stop(task):
        task.cancel()
        await asyncio.wait([task])

    async def connect(*, receive=True, **settings):
        bridge = Telegram(**tg.channel_settings() | settings)
        await bridge.open()
        stack.push_async_callback(bridge.close)
        if receive:
            bridge.receiving = asyncio.create_task(bridge.receive(inbox))
            stack.push_async_callback(stop, bridge.receiving)
        return bridge

    async with AsyncExitStack() as stack:
        yield connect
