import asyncio
import datetime
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, SecretStr

from chatspan.core import Gateway
from chatspan.sdk import Context, Plugin, Sender, SettingsError, ToolResult
from chatspan.sdk.tools import FunctionTool, ThreadLimiter, ToolError


class Place(BaseModel):
    city: str


@dataclass
class Point:
    x: int


async def run(function, **params):
    tool = FunctionTool(function)
    tool.plugin_id = "trips"
    return await (await tool.prepare(tool.check(tool.check(params)), Context(sender=Sender(id="7")))).run()


async def book(who: Context, to: Place, on: datetime.date, seats: Annotated[int, Field(gt=0)] = 1):
    """Book a trip."""
    return f"{who.plugin_id} {who.sender_id} {to.city} {on:%A} {seats}"


async def test_the_signature_is_the_schema_and_arguments_arrive_typed():
    spec = FunctionTool(book).spec
    assert (spec.description, spec.parameters["required"]) == ("Book a trip.", ["to", "on"])
    assert list(spec.parameters["properties"]) == ["to", "on", "seats"]
    assert (await run(book, to={"city": "Oslo"}, on="2030-01-01")).content == "trips 7 Oslo Tuesday 1"


@pytest.mark.parametrize(("wrong", "named"), [({"seats": 0}, "seats"), ({"to": {}}, "to.city"), ({"who": 1}, "who")])
async def test_a_wrong_parameter_is_named(wrong, named):
    with pytest.raises(ToolError, match=named):
        await run(book, **{"to": {"city": "Oslo"}, "on": "2030-01-01", **wrong})


async def test_hooks_see_the_values_that_run():
    def pay(amount: int, sure: bool, kind: Literal["card"] = "card"): ...

    def log_in(password: SecretStr):
        return password.get_secret_value()

    checked = FunctionTool(pay).check({"amount": "500", "sure": "yes"})
    assert checked == {"amount": 500, "sure": True}
    assert (await run(log_in, password="hunter2")).content == "hunter2"


async def test_a_plain_function_runs_in_a_thread_and_may_use_any_names():
    def where(model_config: int, _hidden: int, schema=None):
        return [threading.current_thread() is threading.main_thread(), model_config, _hidden]

    assert (await run(where, model_config=1, _hidden=2)).content == "[false,1,2]"


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "Done."),
        (b"bytes", "bytes"),
        ({"ü": [Point(1), Place(city="Oslo")]}, '{"ü":[{"x":1},{"city":"Oslo"}]}'),
        ([range], "[\"<class 'range'>\"]"),
        (ToolResult("as it is", {"n": 1}), "as it is"),
    ],
)
async def test_any_value_becomes_a_result(value, content):
    async def give():
        return value

    assert (await run(give)).content == content


def starred(*words: str): ...
def opaque(lock: threading.Thread): ...
def misspelt(place: "Plaec"): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize("function", [starred, opaque, misspelt, generator])
def test_a_bad_signature_names_the_plugin_and_the_tool(function):
    plugin = Plugin("trips")
    plugin.tool(function)
    with pytest.raises(SettingsError, match=f'plugin "trips": tool "{function.__name__}"'):
        Gateway(plugins=[plugin])


async def test_a_thread_keeps_its_place_when_its_caller_gives_up_and_a_waiting_call_never_starts():
    threads = ThreadLimiter(1)
    began = asyncio.Event()
    release = threading.Event()
    ran = []
    loop = asyncio.get_running_loop()

    def hang():
        loop.call_soon_threadsafe(began.set)
        release.wait(30)
        ran.append("first")

    first = asyncio.create_task(threads.run(hang))
    await began.wait()
    second = asyncio.create_task(threads.run(lambda: ran.append("second")))
    await asyncio.sleep(0)
    for task in (first, second):
        task.cancel()
    await asyncio.wait([first, second])
    third = asyncio.create_task(threads.run(lambda: ran.append("third")))
    await asyncio.wait([third], timeout=0.05)
    release.set()
    await third
    assert ran == ["first", "third"]
