"""What a container platform and a proxy ask of the server."""

import asyncio
import contextlib
import os
import ssl
import threading

import httpx2
import psutil
import pytest
import trustme
import typer

from agentserve import Agent, Principal, Server, SetupError
from agentserve.cli.commands import dev as dev_command
from agentserve.cli.commands import health
from agentserve.server.settings.environment import load_env_file
from tests.support.processes import FREE_PORTS, ServerProcess
from tests.support.waiting import until


def test_the_port_of_a_platform(sample, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    for name in ("AGENTSERVE_PORT", "AGENTSERVE_GRPC_PORT", "AGENTSERVE_PORT_8443_TCP"):
        monkeypatch.setenv(name, "tcp://10.0.0.7:8443")
    settings = Server(sample).settings
    assert (settings.port, settings.grpc_port) == (9000, 50051)
    monkeypatch.setenv("AGENTSERVE_PORT", "9001")
    assert Server(sample).settings.port == 9001


def test_a_secret_in_a_file(sample, monkeypatch, tmp_path):
    monkeypatch.delenv("AGENTSERVE_MQTT")
    monkeypatch.setenv("AGENTSERVE_MQTT_FILE", str(tmp_path / "secret"))
    with pytest.raises(SetupError, match=r"AGENTSERVE_MQTT_FILE .* cannot be read"):
        Server(sample)
    (tmp_path / "secret").write_text("mqtt://ada:hunter2@localhost\r\n", "utf-8-sig")
    assert Server(sample).settings.mqtt == "mqtt://ada:hunter2@localhost"


def test_an_empty_secret_is_not_taken_for_the_default(sample, monkeypatch, tmp_path):
    (tmp_path / "store").write_text("\n")
    monkeypatch.setenv("AGENTSERVE_STORE_FILE", str(tmp_path / "store"))
    with pytest.raises(SetupError, match=r"AGENTSERVE_STORE_FILE \S+ is empty"):
        Server(sample)


def test_a_key_file_is_named_and_never_read_as_a_path(sample, monkeypatch, tmp_path):
    key = tmp_path / "key.pem"
    key.write_text("the private key")
    for name in ("TLS_CERT", "TLS_KEY", "SIGNING_KEY"):
        monkeypatch.setenv(f"AGENTSERVE_{name}_FILE", str(key))
    settings = Server(sample).settings
    assert (settings.tls_cert, settings.tls_key, settings.signing_key) == (key, key, (str(key),))


def test_an_env_file_beside_what_a_platform_sets(sample, tmp_path, monkeypatch):
    (tmp_path / "store").write_text("redis://outer")
    outer = {"AGENTSERVE_PORT": "tcp://10.0.0.7:8443", "AGENTSERVE_STORE_FILE": str(tmp_path / "store")}
    monkeypatch.setattr(os, "environ", outer)
    (tmp_path / ".env").write_text("AGENTSERVE_PORT=9000\nAGENTSERVE_STORE=redis://inner\n")
    load_env_file(tmp_path / ".env")
    settings = Server(sample).settings
    assert (settings.port, settings.store) == (9000, "redis://outer")


def test_a_value_that_no_environment_can_hold(tmp_path):
    (tmp_path / ".env").write_text(f"# {'padding ' * 9}\nODD=hunter\0two\n")
    with pytest.raises(SetupError, match="NUL"):
        load_env_file(tmp_path / ".env")


def test_sigterm_during_a_slow_import(run, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import sys, time\nprint('importing', file=sys.stderr)\ntime.sleep(600)"
    )
    assert run("slow").wait_for("importing").stop() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(os, "environ", {"KEPT": "outer"})
    path = tmp_path / ".env"
    path.write_text("FIRST=é\n# a note\n\nexport KEY='a$b ${FIRST}'\nKEPT=inner\n", encoding, newline="\r\n")
    load_env_file(path)
    assert os.environ == {"KEPT": "outer", "FIRST": "é", "KEY": "a$b ${FIRST}"}
    path.write_text("A=1\n\nKEY: hunter2\n", encoding)
    with pytest.raises(SetupError, match=r"^Line 3 of --env-file \S+ is not NAME=value\.$"):
        load_env_file(path)


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-le"])
def test_an_env_file_in_another_wide_encoding_is_refused_with_the_remedy(tmp_path, encoding):
    (path := tmp_path / ".env").write_text("A=1\n", encoding)
    with pytest.raises(SetupError, match=r"^--env-file \S+\.env is UTF-32, or .* Save it as UTF-8\.$"):
        load_env_file(path)


async def test_a_renewed_certificate_is_served_without_a_restart(serve, sample, tmp_path, caplog):
    path = tmp_path / "tls.pem"

    def issue():
        authority, trust = trustme.CA(), ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
        authority.configure_trust(trust)
        return trust

    async def answers(trust):
        async with httpx2.AsyncClient(verify=trust, trust_env=False) as http:
            return (await http.get(f"{server.addresses.http}/healthz")).is_success

    old = issue()
    server = await serve(sample, tls_cert=path)
    path.write_text("half writ")
    assert await answers(old)
    assert "keeps its previous certificate" in caplog.text
    assert await answers(issue())
    with pytest.raises(httpx2.ConnectError):
        await answers(old)


FORWARDED = {
    "x-forwarded-for": "198.51.100.1, 203.0.113.9:4711, 127.0.0.2",
    "x-forwarded-proto": "https",
    "x-forwarded-host": "agents.example.com",
    "x-forwarded-prefix": "/ai/",
}


@pytest.mark.parametrize("trusted", [True, False])
async def test_forwarded_headers_count_only_from_a_trusted_proxy(web, trusted):
    seen = []

    def ping() -> None: ...

    def auth(meta):
        seen.append(meta.peer.address)
        return Principal("ada")

    proxies = "127.0.0.0/8" if trusted else "192.0.2.1"
    http = await web(
        Agent("a", skills=[ping], auth=auth),
        no_tls=True,
        trusted_proxies=proxies,
        allow_hosts="agents.example.com",
    )
    accepted = await http.post("/a/ping/", headers={**FORWARDED, "prefer": "respond-async"})
    base = "https://agents.example.com/ai" if trusted else http.server.addresses.http
    assert accepted.headers["location"] == f"{base}/tasks/{accepted.json()['id']}"
    assert seen[0] == ("203.0.113.9" if trusted else "127.0.0.1")


def test_dev_reloads_and_survives_a_syntax_error(tmp_path):
    app = tmp_path / "app.py"
    source = "from agentserve import skill\n@skill\ndef say() -> str: return {}\n"
    app.write_text(source.format("'one'"))
    dev = ServerProcess(["dev", "app", *FREE_PORTS], tmp_path)

    def say():
        return httpx2.post(f"{dev.ready().addresses.http}/app/say", trust_env=False).json()

    try:
        assert (say(), dev.addresses.http[:5]) == ("one", "http:")
        dev.wait_for("app/say  ok")
        app.write_text(source.format("'two"))
        dev.wait_for("Waiting for a change")
        assert "SyntaxError" in dev.stderr and 'app.py", line 3' in dev.stderr
        app.write_text(source.format("'two'").replace("def say", "def more(): ...\n@skill\ndef say"))
        dev.wait_for("more, say")
        assert say() == "two"
        assert dev.stop() == 0
        with pytest.raises(httpx2.ConnectError):
            say()
    finally:
        dev.kill()


async def test_a_killed_dev_takes_its_server_with_it(tmp_path):
    (tmp_path / "app.py").write_text("from agentserve import skill\n@skill\ndef say() -> None: ...\n")
    dev = ServerProcess(["dev", "app", *FREE_PORTS], tmp_path)
    try:
        (server,) = psutil.Process(dev.ready().process.pid).children()
        dev.process.kill()

        def ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                return server.status() == psutil.STATUS_ZOMBIE
            return True

        await until(ended, "the server to end")
    finally:
        dev.kill()


def test_dev_follows_its_env_file_whose_settings_beat_its_defaults(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/app.py").write_text("from agentserve import skill\n@skill\ndef say() -> None: ...\n")
    (tmp_path / ".env").write_text("not a setting\n")
    dev = ServerProcess(["dev", "app", "--env-file", "../.env", *FREE_PORTS], tmp_path / "project")
    try:
        assert "Line 1 of --env-file" in dev.wait_for("Waiting for a change").stderr
        trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "tls.pem"
        )
        (tmp_path / ".env").write_text("AGENTSERVE_TLS_CERT=../tls.pem\nAGENTSERVE_CONSOLE=false\n")
        assert dev.ready().addresses.http.startswith("https:")
        assert "Console" not in dev.stderr
    finally:
        dev.kill()


def test_dev_starts_in_a_folder_whose_other_files_never_stop_changing(tmp_path):
    (tmp_path / "app.py").write_text("from agentserve import skill\n@skill\ndef say() -> None: ...\n")
    dev, done = ServerProcess(["dev", "app", *FREE_PORTS], tmp_path), threading.Event()

    def keep_writing():
        while not done.wait(0.01):
            (tmp_path / "other.log").write_text("a line")

    (writer := threading.Thread(target=keep_writing)).start()
    try:
        assert "reloading" not in dev.wait_for("  curl ", timeout=20).stderr
    finally:
        done.set()
        writer.join()
        dev.kill()


@pytest.mark.parametrize(("host", "plain"), [("127.0.0.1", "True"), ("0.0.0.0", "False")])
def test_dev_is_plain_only_on_loopback(monkeypatch, host, plain):
    monkeypatch.setenv("AGENTSERVE_HOST", host)
    assert dev_command._environment({}, None)["AGENTSERVE_NO_TLS"] == plain


@pytest.mark.parametrize("mode", ["plain", "tls", "client certificates"])
async def test_the_health_command(serve, sample, tmp_path, capsys, mode):
    with pytest.raises(typer.Exit):
        health.command()
    trustme.CA().cert_pem.write_to_path(tmp_path / "clients.pem")
    settings = {
        "plain": {"no_tls": True},
        "tls": {},
        "client certificates": {"client_ca": tmp_path / "clients.pem"},
    }
    server = await serve(sample, **settings[mode])
    await asyncio.to_thread(health.command)
    await server.runtime.services["http"].stop_accepting()
    with pytest.raises(typer.Exit):
        await asyncio.to_thread(health.command)
    assert capsys.readouterr().out == "ok\n"
