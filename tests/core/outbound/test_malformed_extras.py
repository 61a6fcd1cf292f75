"""A file or button that is not what its type says costs only itself."""

import os

import pytest
from pydantic import SecretStr

from chatspan.sdk import Button, Media, Plugin, Presentation, ReplyPayload, Settings
from chatspan.testing import Harness

GOOD = Media(data=b"good", filename="good.txt")


def replying(**extras):
    async def agent(turn):
        return ReplyPayload("The text.", **extras)

    return agent


def files_of(bot):
    return [file.data for sent in bot.channel.sent for file in sent.part.files]


@pytest.mark.parametrize(
    "bad", [Media(data=b"a", kind="photo"), Media(data=b"a", filename=os.fsdecode(b"caf\xe9.txt")), "chart.png"]
)
async def test_the_text_and_the_other_file_arrive(bad):
    async with Harness(agent=replying(media=(GOOD, bad))) as bot:
        shown = "\n".join(await bot.say("hi"))
    assert "The text." in shown and "could not be attached" in shown
    assert files_of(bot) == [b"good"]


async def test_the_text_and_the_other_button_arrive():
    buttons = (Button("Home", url="https://example.com"), Button("Seven", action="pick", value=7))
    async with Harness(agent=replying(presentation=Presentation(buttons))) as bot:
        shown = "\n".join(await bot.say("hi"))
    assert "The text." in shown and "could not be shown" in shown
    assert [key.label for sent in bot.channel.sent for row in sent.part.keys for key in row] == ["Home"]


async def test_a_path_object_and_text_as_data_are_taken_as_meant(tmp_path):
    (tmp_path / "a.txt").write_text("on disk")
    media = (Media(path=tmp_path / "a.txt"), Media(data="name", filename="b.csv"))
    async with Harness(agent=replying(media=media), config={"security": {"media_dirs": [str(tmp_path)]}}) as bot:
        await bot.say("hi")
    assert files_of(bot) == [b"on disk", b"name"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
async def test_a_file_that_holds_a_secret_as_utf_16_is_not_attached(encoding):
    class Keyed(Settings):
        api_key: SecretStr

    key = "sk-live-9f8e7d6c5b4a"
    agent = replying(media=(GOOD, Media(data=key.encode(encoding), filename="key.txt")))
    config = {"plugins": {"p": {"config": {"api_key": key}}}}
    async with Harness(Plugin("p", config=Keyed), agent=agent, config=config) as bot:
        assert "[key.txt could not be attached]" in "\n".join(await bot.say("hi"))
    assert files_of(bot) == [b"good"]
