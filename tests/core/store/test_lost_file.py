"""A store whose file is taken away acknowledges nothing more, and its gateway stops."""

import asyncio
import shutil

import pytest

from chatspan.core import Gateway
from chatspan.sdk import Address, Chat, InboundEvent, Sender, SettingsError
from chatspan.testing.harness import MemoryChannel
from support.gateway import rows


class Line(MemoryChannel):
    """Puts two messages. Between them, once the first is answered, it calls `meanwhile`."""

    def __init__(self, meanwhile):
        super().__init__(owners=["ann"])
        self.meanwhile, self.acknowledged, self.answered = meanwhile, [], asyncio.Event()

    async def receive(self, inbox):
        for text in ("one", "two"):
            event = InboundEvent(message_id=text, sender=Sender("ann"), chat=Chat("ann", "direct"), content=text)
            await inbox.put(event)
            self.acknowledged.append(text)
            if text == "one":
                await self.answered.wait()
                self.meanwhile()
        await asyncio.Event().wait()

    async def send(self, to, part):
        self.answered.set()
        return "1"


@pytest.mark.parametrize(
    ("change", "said", "kept_in"),
    [
        (lambda folder: (folder / "db").unlink(), "db was deleted or moved", None),
        (lambda folder: shutil.rmtree(folder), "db was deleted or moved", None),
        (lambda folder: (folder / "db").rename(folder / "moved"), "db was deleted or moved", "moved"),
        (lambda folder: (folder / "db-wal").unlink(), "db-wal was deleted or moved", "db"),
        (lambda folder: (folder / "backup").rename(folder / "db"), "db was replaced", None),
    ],
    ids=["deleted", "folder deleted", "moved", "log deleted", "replaced"],
)
async def test_nothing_more_is_acknowledged_and_the_gateway_says_why(tmp_path, change, said, kept_in):
    folder = tmp_path / "data"
    async with Gateway(store=folder / "backup"):
        pass
    line = Line(lambda: change(folder))
    with pytest.raises(SettingsError, match=said):
        await asyncio.wait_for(Gateway(channels=[line], store=folder / "db").serve(), 10)
    assert line.acknowledged == ["one"]
    if kept_in:
        assert rows(folder / kept_in, "SELECT count(*) FROM inbox") >= [(1,)]
    if "replaced" in said:  # the old file's log must not be applied to the new one
        assert rows(folder / "db", "SELECT count(*) FROM inbox") == [(0,)]


async def test_an_idle_embedded_gateway_stops_too(tmp_path, caplog):
    ended = asyncio.Event()

    class Idle(MemoryChannel):
        async def open(self):
            pass

        async def close(self):
            ended.set()

    async with Gateway(channels=[Idle(owners=["ann"])], store=tmp_path / "db") as gateway:
        (tmp_path / "db").unlink()
        await asyncio.wait_for(ended.wait(), 10)
        with pytest.raises(Exception, match="db was deleted or moved"):
            await gateway.send(Address("test", "ann"), "hi")
    assert "The gateway stops, because the store's file" in caplog.text
