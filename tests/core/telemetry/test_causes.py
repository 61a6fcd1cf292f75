import pytest

from chatspan.core.base.outcomes import Code
from chatspan.core.telemetry.causes import meaning


@pytest.mark.parametrize("code", Code)
def test_every_code_has_a_meaning_under_its_stored_value(code):
    assert meaning(code.value, "waiting").tone != "waiting"


@pytest.mark.parametrize("stored", [None, "from_a_later_version"])
def test_an_unknown_code_takes_the_given_tone(stored):
    assert meaning(stored, "quiet") == ("quiet", "")
