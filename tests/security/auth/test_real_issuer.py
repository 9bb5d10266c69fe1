"""Against node's oidc-provider."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from agentserve import Agent, Context
from agentserve.security.auth.issuers import direct_http
from agentserve.security.tokens import ClientCredentials
from tests.support.issuer import bearer
from tests.support.processes import ROOT
from tests.support.wires.http import http_client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

VERSION = "8.8.1"
AUDIENCE = "urn:example:library"


@pytest.fixture
def provider():
    home = ROOT / ".tools" / f"oidc-provider-{VERSION}"
    if not (home / "node_modules" / ".package-lock.json").exists():
        home.mkdir(parents=True, exist_ok=True)
        install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", home]
        subprocess.run([*install, f"oidc-provider@{VERSION}"], check=True)
    script = shutil.copy(Path(__file__).with_name("provider.mjs"), home)
    with subprocess.Popen(["node", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line.split()[1] for line in process.stdout if line.startswith("issuer "))
        finally:
            process.kill()


async def test_both_sides_find_the_issuer_through_discovery_alone(provider, serve):
    async def whoami(ctx: Context) -> str:
        return ctx.principal.subject

    agent = Agent("library", skills=[whoami], scopes=["read"])
    async with http_client(await serve(agent, jwt_issuer=provider, jwt_audience=AUDIENCE)) as client:
        challenge = dict(
            re.findall(r'(\w+)="([^"]*)"', (await client.post("/library")).headers["www-authenticate"])
        )
        (issuer,) = (await client.get(challenge["resource_metadata"])).json()["authorization_servers"]

        async def call(scopes, resource):
            source = ClientCredentials(
                issuer=issuer,
                client_id="planner",
                client_secret="planner-secret",
                scopes=scopes,
                resource=resource,
            )
            return await client.post("/library", headers=bearer(await source.token(direct_http(None))))

        assert (await call(challenge["scope"], AUDIENCE)).json() == "planner"
        assert (await call("write", AUDIENCE)).status_code == 403
        assert (await call("read", "urn:example:other")).status_code == 401
