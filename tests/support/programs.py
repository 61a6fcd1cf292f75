"""Finding the real servers and programs that some tests need."""

import os
import shutil

import pytest


def require(program, path=None):
    """The program's full path. Without it the test is skipped, or fails in CI."""
    found = shutil.which(program, path=path) or shutil.which(program, path="/usr/sbin")
    if found is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{program} is not installed")
    return found
