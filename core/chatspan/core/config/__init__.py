"""The settings: their models, the file that they are read from, and the code that they name."""

from .models import (
    AdminSettings,
    AgentSettings,
    Config,
    HttpSettings,
    LimitSettings,
    PluginSettings,
    SessionSettings,
    VoiceSettings,
)

__all__ = [
    "AdminSettings",
    "AgentSettings",
    "Config",
    "HttpSettings",
    "LimitSettings",
    "PluginSettings",
    "SessionSettings",
    "VoiceSettings",
]
