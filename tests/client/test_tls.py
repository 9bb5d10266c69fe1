"""Client certificates, and brokers behind TLS."""

import shutil
import subprocess

import pytest

from agentserve import MutualTLS, Problem
from agentserve.security.development_ca import development_tls
from tests.support.fixtures.client import address_of
from tests.support.sample import sample_agent


@pytest.fixture
def certificate(tmp_path):
    cert, key = tmp_path / "ada.pem", tmp_path / "ada.key"
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(
        [*request, "-subj", "/CN=ada", "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key


@pytest.mark.parametrize("binding", ["https", "wss", "grpc"])
async def test_a_client_certificate_identifies_the_caller(client_to, probe, certificate):
    cert, key = certificate
    client, uri = await client_to(
        sample_agent(probe, auth=MutualTLS()), {"client_ca": cert}, cert=(cert, key)
    )
    assert "ada" in (await client.call(f"{uri}/facts"))["subject"]


async def test_a_broker_behind_tls_is_verified(serve, make_client, make_mosquitto, sample, tmp_path):
    (tmp_path / "broker").mkdir()
    tls = development_tls(tmp_path / "broker", ["127.0.0.1"])
    broker = make_mosquitto(f"certfile {tls.cert}", f"keyfile {tls.key}").start()
    url = broker.url.replace("mqtt:", "mqtts:")
    server = await serve(sample, no_tls=True, mqtt=url, mqtt_ca=tls.development_ca)
    uri = f"{address_of(server, binding='http')}/facts"
    descriptor = dict((await (await make_client()).resolve(uri)).descriptor)
    options = {"static": {"agent://named": descriptor}, "transport": "mqtt", "retries": 0}
    trusting, doubting = await make_client(ca=tls.development_ca, **options), await make_client(**options)
    assert (await trusting.call("agent://named/facts"))["transport"] == "mqtt"
    with pytest.raises(Problem, match="not trusted"):
        await doubting.call("agent://named/facts")


@pytest.mark.parametrize("binding", ["https", "grpc"])
async def test_the_systems_folder_of_authorities_is_trusted(
    serve, make_client, sample, binding, tmp_path, monkeypatch
):
    server = await serve(sample)
    (folder := tmp_path / "authorities").mkdir()
    shutil.copy(server.ca, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    client = await make_client()
    assert await client.call(f"{address_of(server, binding=binding)}/add", {"a": 1, "b": 2}) == 3


async def test_every_command_that_connects_takes_a_client_certificate(serve, shell, probe, certificate):
    cert, key = certificate
    server = await serve(sample_agent(probe, auth=MutualTLS(), private=True), client_ca=cert)
    uri, site = address_of(server), server.addresses.http
    for command in (
        ["describe", uri],
        ["resolve", uri],
        ["validate", f"{site}/sample/agent.json"],
        ["search", "add", "--registry", site, "--level", "skill"],
    ):
        assert (await shell(*command, "--cert", cert, "--key", key, "--json")).value, command
