import httpx2

from agentserve import Agent, skill


async def test_a_call_names_its_version_in_a_header_and_caches_are_told(serve):
    @skill(read_only=True, content_types={"produces": ["text/plain"]})
    def name() -> str:
        return "shop"

    agents = [Agent("shop", version=version, skills=[name]) for version in ("1.0.0", "2.0.0")]
    server = await serve(agents, no_tls=True)
    async with httpx2.AsyncClient(base_url=server.addresses.http, trust_env=False) as http:
        for headers in (
            {"accept": "application/json", "x-agent-version": "1"},
            {"accept": "text/plain", "x-agent-version": "1"},
            {"accept": 'application/agent+json; profile="https://agent-uri.org/profile/v1"'},
        ):
            reply = await http.get("/shop/name", headers=headers)
            assert reply.text.strip('"') == "shop"
            assert reply.headers["x-agent-version"] == "1.0.0"
            assert reply.headers["vary"] == "accept, x-agent-version"
