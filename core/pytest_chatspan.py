"""The pytest plugin. pytest loads it in every project, so it imports chatspan only for a test that asks.

It is a top-level module because, in a distribution with none, pytest takes the contents of `chatspan/` for
top-level names, and warns in every run that `__main__` cannot be rewritten.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from chatspan.testing.conformance import Driver
    from chatspan.testing.harness import Harness

# pytest-asyncio's strict mode runs only its own fixtures, but a project need not have it installed.
_async_fixture = import_module("pytest_asyncio" if find_spec("pytest_asyncio") else "pytest").fixture


async def _harness(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[Callable[..., Awaitable["Harness"]]]:
    """`bot = await harness(plugin, ...)`: a running `Harness` with a store and a workspace of its own."""
    from chatspan.testing.harness import Harness

    async def start(*plugins: Any, **options: Any) -> Harness:
        folder = tmp_path_factory.mktemp("harness")
        options["config"] = {"workspace": folder / "workspace", **(options.get("config") or {})}
        options.setdefault("store", folder / "chatspan.db")
        return await running.enter_async_context(Harness(*plugins, **options))

    async with AsyncExitStack() as running:
        yield start


harness = _async_fixture(_harness, name="harness")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance" in metafunc.fixturenames:
        from chatspan.testing.conformance import CHECKS

        metafunc.parametrize("conformance", list(CHECKS), indirect=True)


@pytest.fixture
def conformance(request: pytest.FixtureRequest) -> Callable[["Driver"], Awaitable[None]]:
    """`await conformance(MyDriver())`: the test runs once for each check of the adapter conformance kit."""
    from chatspan.testing.conformance import NotApplicable, run_check

    async def run(driver: "Driver") -> None:
        try:
            await run_check(request.param, driver)
        except NotApplicable as reason:
            pytest.skip(str(reason))

    return run
