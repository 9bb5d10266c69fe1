"""Calls each skill that the reference defines, and that its page does not go on to call."""

import ast
import base64

import pytest

from agentserve import Principal
from agentserve.testing import TestClient
from tests.support.manual import PAGES, agents_of, blocks, defined
from tests.support.processes import ROOT

ABC = base64.b64encode(b"abc").decode()
# For each page's skills: the parameters, the answers to its questions, and the result.
CALLS = {
    "a2a.md": {"add": ({"a": 1, "b": 2}, [], 3), "explain": ({"text": "hi"}, [], "Try: add 1 2")},
    "client.md": {
        "polish": ({"text": "a  b"}, [], "a b"),
        "publish": ({"text": "a  b"}, [], "Published: a b"),
    },
    "conversations.md": {
        "support/chat": ({"message": "Hello"}, [], ["That is message 1."]),
        "travel/chat": ({"message": "BA1"}, [True], "PNR-1"),
    },
    "draft-01.md": {"guess_language": ({"text": "Straße"}, [], "de")},
    "files.md": {"size": ({"upload": {"data": ABC}}, [], 3)},
    "formats.md": {"getWeather": ({"place": "Rome"}, [], "Sun in Rome")},
    "matrix.md": {"approve": ({"order": 7}, [], "Order 7 was approved by ada.")},
    "mcp.md": {
        "page": ({"name": "intro"}, [], "Welcome."),
        "edit": ({"name": "new", "text": "Hi"}, [], None),
        "trip": ({"country": "it", "city": "Rome"}, [], "Plan 2 days in Rome."),
        "describe_workspace": ({}, [{"roots": []}, {"text": "Empty."}], "Empty."),
    },
    "memory.md": {"order": ({}, [], {"drink": "tea", "sugars": 0})},
    "openai.md": {"chat": ({"message": "a b c", "max_tokens": 2}, [], "a b")},
    "rate-limits.md": {"search": ({"query": "tea"}, [], ["tea"])},
    "schedules.md": {"digest": ({"top": 5}, [], "The top 5"), "poll": ({"feed": "a"}, [], None)},
    "skills.md": {
        "greet": ({}, ["formal"], "Good day"),
        "tax": ({"item": "tea", "cents": 200}, [], 14),
        "ping": ({}, [], "pong"),
        "today": ({"city": "Rome"}, [], "Sunny in Rome"),
    },
    "tasks.md": {
        "buy": ({"seat": "7A"}, [True], "for hold-7A"),
        "check": ({"line": 13}, [], False),
        "check_all": ({"lines": 2}, [], True),
    },
    "versions.md": {"thumbnail": ({"image": ABC}, [], ABC)},
    "workflows.md": {"summarise": ({"text": "Tea"}, [], "Tea")},
}
# These wait, so each has a test of its own below.
WAITING = {"workflows.md": {"refund", "order", "provider_hook"}}
ADA = Principal("ada", ["approve"])


def shown(page):
    """The agents of each example that defines skills and does nothing with them."""
    for block in blocks(page):
        if block.language == "python" and not block.note and "skill" in block.code:
            tree = ast.parse(block.code)
            names = [getattr(node, "name", "") for node in tree.body]
            if not any(name == "main" or name.startswith("test_") for name in names):
                yield agents_of(defined(block.code))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.parent.name == "docs"], ids=lambda page: page.name
)
async def test_each_skill_gives_what_its_page_leads_one_to_expect(page):
    calls, called = CALLS.get(page.name, {}), set()
    for agents in filter(None, shown(page)):
        async with TestClient(agents, principal=ADA) as client:
            for agent in agents:
                for skill in (await client.resolve(agent.name)).descriptor["skills"]:
                    name, uri = skill["id"], f"{agent.name}/{skill['id']}"
                    if name not in WAITING.get(page.name, ()):
                        called.add(key := uri if uri in calls else name)
                        params, answers, expected = calls[key]
                        result = await client.call(uri, params, answers=answers)
                        # A receipt begins with its step's key, which is random.
                        assert result.endswith(expected) if name == "buy" else result == expected
    assert called == calls.keys()


async def test_the_workflows_that_wait():
    refunding, ordering, _ = shown(ROOT / "docs/workflows.md")
    async with TestClient(refunding) as client:
        assert await client.check_replay("refund", {"order": "A1"}, answers=[True]) == "Refunded A1"
    async with TestClient(ordering) as client:
        task = await client.submit("order")
        await client.call("provider_hook", {"event": "e1", "task": task.id, "cents": 500})
        assert await task.result() == 500
