import pytest

from chatspan.core.agent.models import provider as provider_module
from chatspan.core.agent.models.provider import Provider
from chatspan.core.config import ProviderSettings
from chatspan.testing.model import FakeModel


@pytest.fixture
async def model():
    async with FakeModel() as fake:
        yield fake


@pytest.fixture
async def connect(model, monkeypatch):
    monkeypatch.setattr(provider_module, "FIRST_WAIT_SECONDS", 0.001)
    made = []

    def connect(**settings):
        made.append(Provider("main", ProviderSettings(**{"base_url": model.base_url, **settings})))
        return made[-1]

    yield connect
    for provider in made:
        await provider.close()


@pytest.fixture
def provider(connect):
    return connect()
