"""The pytest plugin. pytest loads it in every project, so it imports chatspan only for a test that asks."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .conformance import Driver


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance" in metafunc.fixturenames:
        from .conformance import CHECKS

        metafunc.parametrize("conformance", list(CHECKS), indirect=True)


@pytest.fixture
def conformance(request: pytest.FixtureRequest) -> Callable[["Driver"], Awaitable[None]]:
    """`await conformance(MyDriver())`: the test runs once for each check of the adapter conformance kit."""
    from .conformance import NotApplicable, run_check

    async def run(driver: "Driver") -> None:
        try:
            await run_check(request.param, driver)
        except NotApplicable as reason:
            pytest.skip(str(reason))

    return run
