"""The agents and model providers that one version of the settings defines."""

import logging
from dataclasses import dataclass

from chatspan.core.config import AgentSettings, VoiceSettings
from chatspan.sdk import Agent
from chatspan.sdk.models import ModelError

from .models.client import ModelClient
from .tools.toolbox import Toolbox

log = logging.getLogger("chatspan")


@dataclass(frozen=True)
class LoadedAgent:
    settings: AgentSettings
    function: Agent | None
    """Unset for the built-in agent."""
    toolbox: Toolbox


@dataclass(frozen=True)
class Agents:
    by_id: dict[str, LoadedAgent]
    providers: dict[str, ModelClient]
    voice: VoiceSettings

    def get(self, agent_id: str | None) -> LoadedAgent:
        """An agent that a reload has removed since the work was queued gives way to the default one."""
        return self.by_id.get(agent_id or "default") or self.by_id["default"]

    async def speak(self, words: str) -> bytes | None:
        """The words as Opus in an Ogg file, if speech is configured and works."""
        voice = self.voice
        if not voice.speech_model:
            return None
        try:
            return await self.providers[voice.provider].speak(voice.speech_model, voice.voice, words)
        except ModelError as error:
            log.warning("A reply is written instead of spoken: %s", error)
            return None
