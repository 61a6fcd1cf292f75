"""Building the provider that a `[providers.*]` table asks for."""

from chatspan.core.agent.models.client import ModelClient
from chatspan.sdk import SettingsError
from chatspan.sdk.models import ProviderSettings

from .extensions import find_provider


def load_provider(name: str, settings: ProviderSettings) -> ModelClient:
    provider_class = find_provider(settings.api, f"providers.{name}.api")
    try:
        return ModelClient(name, provider_class(settings))
    except SettingsError as error:
        raise SettingsError(f"providers.{name}: {error}") from None
