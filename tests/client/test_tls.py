"""Client certificates, and brokers behind TLS."""

import subprocess

import pytest

from agentserve import MutualTLS, Problem
from agentserve.security.development_ca import development_tls
from tests.support.fixtures.client import address_of
from tests.support.sample import sample_agent


@pytest.mark.parametrize("binding", ["https", "wss", "grpc"])
async def test_a_client_certificate_identifies_the_caller(client_to, probe, tmp_path):
    cert, key = tmp_path / "ada.pem", tmp_path / "ada.key"
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(
        [*request, "-subj", "/CN=ada", "-out", cert, "-keyout", key], check=True, capture_output=True
    )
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
