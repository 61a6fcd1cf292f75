"""The conformance kit: what the gateway relies on in an adapter, checked through a small `Driver`."""

from types import MappingProxyType

from . import _abilities, _basics
from ._driver import Driver, Extras, NotApplicable, Refusal
from ._trial import Trial

CHECKS = MappingProxyType({check.__name__: check for check in (*_basics.CHECKS, *_abilities.CHECKS)})


async def run_check(name: str, driver: Driver) -> None:
    """Run one of `CHECKS` on a fresh driver. It raises `AssertionError`, saying what to change, or
    `NotApplicable`."""
    async with Trial(driver).running() as trial:
        await CHECKS[name](trial)
        trial.inbox.raise_faults()


__all__ = ["CHECKS", "Driver", "Extras", "NotApplicable", "Refusal", "run_check"]
