"""Turning the tables of a settings file into a `Config`."""

from collections.abc import Mapping
from typing import Any

from chatspan.sdk import validate_settings

from .config import Config


def parse_config(tables: Mapping[str, Any]) -> Config:
    return validate_settings(Config, tables)
