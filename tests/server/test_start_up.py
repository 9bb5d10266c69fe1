import asyncio
import sys

import pytest

from agentserve import Agent, Server, SetupError
from agentserve.security.development_ca import development_tls
from agentserve.server.banner import banner
from agentserve.server.targets import load_agents

SKILL = "from agentserve import Agent, skill\n@skill\ndef hi() -> str: return 'hi'\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "extra", "target", "names"),
    [
        ("app.py", "", "app", ["app"]),
        ("app.py", "", "app.py:hi", ["app"]),
        ("src/my app.py", "", "src/my app.py", ["my-app"]),
        ("tasks.py", "", "tasks", ["tasks-agent"]),
        ("json.py", "", "json.py", ["json"]),
        ("app.py", "agent = object()", "app", ["app"]),
        ("app.py", "shop = Agent('shop', skills=[hi])", "app", ["shop"]),
        ("app.py", "agent = Agent('one', skills=[hi]); agents = [Agent('two', skills=[hi])]", "app", ["two"]),
        (
            "pkg/app.py",
            "def make(): return [Agent(n, skills=[hi]) for n in 'ab']",
            "pkg.app:make",
            ["a", "b"],
        ),
    ],
)
def test_targets(project, file, extra, target, names):
    (project / file).parent.mkdir(exist_ok=True)
    (project / file).write_text(SKILL + extra, encoding="utf-8-sig", newline="\r\n")
    assert [agent.name for agent in load_agents(target)] == names


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (SKILL, "ap", "Did you mean 'app'"),
        (SKILL, "gone.py", "no file"),
        (SKILL, ":agents", "names no module"),
        (SKILL + "agents = 1", "app:agent", "Did you mean"),
        (SKILL + "agents = 1", "app:agents", "Expected an Agent"),
        ("def make(): raise KeyError('URL')", "app:make", "makes the agents failed: KeyError"),
        ("import a_missing_library", "app", "Importing app failed.*a_missing_library"),
        ("def broken(:", "app", "SyntaxError"),
        ("", "app", "no @skill functions"),
        (SKILL + "shop = Agent('shop', skills=[len])", "app", "'shop'.*in no agent: hi"),
    ],
)
def test_targets_that_fail(project, source, target, words):
    (project / "app.py").write_text(source)
    with pytest.raises(SetupError, match=words):
        load_agents(target)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"prot": 1}, "Did you mean 'port'"),
        ({"port": 70000}, "--port is not valid"),
        ({"no_tls": True, "tls_cert": "x"}, "Remove one"),
        ({"tls_key": "x"}, "needs --tls-cert"),
        ({"public_url": "example.com"}, "should look like https://"),
        ({"public_mqtt_url": "mqtt://ada:hunter2@broker"}, "cannot hold credentials"),
        ({"public_url": "https://0.0.0.0"}, "wildcard"),
        ({"tls_cert": "missing.pem"}, "--tls-cert missing.pem cannot be read"),
        ({"tls_cert": __file__}, "holds no PEM certificate"),
        ({"host": "0.0.0.0"}, "--allow-anonymous"),
        ({"workers": 2}, "agentserve run"),
        ({"state_dir": f"{__file__}/state"}, "--state-dir"),
        ({"unix": "/tmp/" + "x" * 200}, "--unix"),
    ],
)
async def test_settings_that_stop_start_up(serve, sample, settings, words):
    with pytest.raises(SetupError, match=words) as raised:
        await serve(sample, **settings)
    assert "hunter2" not in str(raised.value)


def test_the_environment_gives_settings_and_arguments_win(sample, monkeypatch):
    monkeypatch.setenv("AGENTSERVE_GRACE", "3")
    monkeypatch.setenv("AGENTSERVE_ALLOW_ORIGINS", "https://a.example, https://b.example")
    settings = Server(sample).settings
    assert (settings.grace, settings.allow_origins) == (3, ("https://a.example", "https://b.example"))
    assert Server(sample, grace=4).settings.grace == 4
    monkeypatch.setenv("AGENTSERVE_GRACE", "long")
    with pytest.raises(SetupError, match="AGENTSERVE_GRACE is not valid"):
        Server(sample)


async def test_a_key_that_is_not_the_certificate_s(serve, sample, tmp_path):
    files = development_tls(tmp_path, [])
    with pytest.raises(SetupError, match="not this certificate's"):
        await serve(sample, tls_cert=files.cert, tls_key=tmp_path / "ca-key.pem")


def test_the_development_ca_lasts_and_its_certificate_follows_the_names(tmp_path):
    first = development_tls(tmp_path, [])
    ca, certificate = first.development_ca.read_bytes(), first.cert.read_bytes()
    assert b"PRIVATE" not in ca
    assert development_tls(tmp_path, ["localhost"]).cert.read_bytes() == certificate
    renamed = development_tls(tmp_path, ["agents.example"])
    assert (renamed.development_ca.read_bytes(), renamed.cert.read_bytes() == certificate) == (ca, False)


async def test_a_state_folder_with_the_user_s_files_is_not_hidden_from_git(serve, sample, tmp_path):
    (tmp_path / "mine.txt").touch()
    await serve(sample, state_dir=tmp_path)
    assert not (tmp_path / ".gitignore").exists()


async def test_a_server_leaves_no_asyncio_task_and_can_run_again(sample, tmp_path):
    server = Server(sample, port=0, grpc_port=0, state_dir=tmp_path)
    before = asyncio.all_tasks()
    for _ in range(2):
        async with server:
            assert server.runtime.troubles() == {}
        assert asyncio.all_tasks() == before


async def test_health_routes(web, sample):
    http = await web(sample)
    assert [(await http.get(path)).json() for path in ("/healthz", "/readyz")] == [{"status": "ok"}] * 2
    http.server.runtime.dispatcher.draining = True
    assert [(await http.get(path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]


async def test_the_banner_suggests_a_call_that_is_still_served(serve):
    old, new = Agent("shop", version="1.0.0"), Agent("shop", version="2.0.0")
    old.skill(lambda: 1, id="dropped", read_only=True)
    new.skill(lambda: 1, id="retired", read_only=True, sunset="2020-01-01")
    new.skill(lambda: 1, id="current")
    assert "/shop/current -d" in banner((await serve([old, new])).runtime)
