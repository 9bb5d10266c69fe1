import pytest

from tests.support.framework_agents import FRAMEWORKS, NO_TELEMETRY, Tools
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Also for the processes that a test starts."""
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server
    assert [each.refusal for each in server.requests if each.refusal] == []


@pytest.fixture
def tools(tmp_path):
    return Tools(tmp_path)


@pytest.fixture
def api():
    """Parametrise it to cover Chat Completions too."""
    return "responses"


@pytest.fixture(params=FRAMEWORKS)
def framework(request, model_server, tools, api):
    return FRAMEWORKS[request.param](model_server.url, tools, api)
