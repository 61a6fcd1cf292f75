"""The manual's commands, settings and requests are the product's."""

import asyncio
import inspect
import json
import re
import shlex
import tomllib
from pathlib import Path

from chatspan.core.config import AdminSettings
from support.gateway import clean_environment
from support.operating import TOKEN, billing
from support.programs import require

DOCS = Path(__file__).parents[3] / "docs"
ADMIN, OPERATING = ((DOCS / name).read_text("utf-8") for name in ("admin.md", "operating.md"))


async def test_each_command_is_taken_as_written(operator):
    await operator.start()
    commands = re.findall(r"^\| `chatspan (.*?)`", OPERATING, re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        names_nothing = re.search("CODE|KEY|ID", command) and not command.startswith("why")
        await operator.run(*shlex.split(command), exit_code=1 if names_nothing else 0)  # bad usage is 2


async def test_the_table_of_methods_is_complete(operator):
    api = (await operator.start()).gateway.runtime.admin._api
    table = re.findall(r"^\| (`[a-z].*?) \|(.*?)\|", ADMIN, re.MULTILINE)
    documented = {
        method: re.findall(r"(\**)`(\w+)`", parameters)
        for methods, parameters in table
        for method in re.findall("`(.*?)`", methods)
    }
    assert documented == {
        method: [
            ("**" if each.default is each.empty else "", name)
            for name, each in inspect.signature(operation).parameters.items()
        ]
        for method, operation in (api.reads | api.changes).items()
    }


async def test_the_settings_and_the_requests_work(operator):
    table = tomllib.loads(re.search("```toml(.*?)```", ADMIN, re.DOTALL)[1])["admin"]
    assert AdminSettings(**table | {"token": TOKEN}) == AdminSettings(token=TOKEN)

    require("curl")
    await (await operator.start(billing())).say("hello", "42")
    script = re.search("```sh(.*?)```", ADMIN, re.DOTALL)[1].replace("telegram:", "test:")
    shell = await asyncio.create_subprocess_shell(
        script.replace("http://127.0.0.1:8081", operator.url).replace("curl", "curl -q --silent -w '\\n'"),
        env=clean_environment(ADMIN_TOKEN=TOKEN),
        stdout=asyncio.subprocess.PIPE,
    )
    (story,), session = map(json.loads, (await shell.communicate())[0].splitlines())
    assert story["outcome"] == "answered" and session["plugin_extensions"]["billing"]["Plan"]["tier"] == "pro"
