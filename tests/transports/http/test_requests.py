import json

import pytest

from agentserve import Agent, Problem, skill


@pytest.fixture
async def http(web, sample):
    return await web(sample)


async def test_bodies_that_are_read_as_json(http):
    for content_type in (
        None,
        "application/json; charset=utf-8",
        "application/x-www-form-urlencoded",
        "x/y+json",
    ):
        headers = {"content-type": content_type} if content_type else {}
        for body in (b'{"a": 1, "b": 2}', b'\xef\xbb\xbf\r\n{"a": 1,\r\n"b": 2}\r\n'):
            response = await http.post("/sample/add", content=body, headers=headers)
            assert (response.status_code, response.headers["content-type"], response.text) == (
                200,
                "application/json",
                "3",
            )


async def test_a_form_is_read_like_a_query_and_the_body_wins_over_the_query(http):
    assert (await http.post("/sample/add", data={"a": "1", "b": "2"})).json() == 3
    assert (await http.post("/sample/add?a=junk&b=2", json={"a": 1})).json() == 3
    assert (await http.post("/sample/echo")).json() is None


async def test_bodies_that_are_refused(http):
    for body, headers, status, cause in [
        ('{"a": 1}'.encode("utf-16"), {}, 400, "UTF-16"),
        ('{"a": 1}'.encode("utf-16"), {"content-type": "application/x-www-form-urlencoded"}, 400, "UTF-16"),
        (b"a=%ff", {"content-type": "application/x-www-form-urlencoded"}, 400, "UTF-8"),
        (b"1", {"content-type": "text/plain"}, 415, "application/json"),
        (b"1\n", {"content-type": "application/x-ndjson"}, 415, "reads no stream"),
        (b"{}", {"content-encoding": "br"}, 415, "Content-Encoding"),
    ]:
        response = await http.post("/sample/add", content=body, headers=headers)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text


async def test_get_is_for_read_only_skills_and_calls_without_parameters(web, sample, probe):
    sample.skill(lambda: probe.log.append("erased"), id="erase", destructive=True)
    http = await web(sample)
    assert (await http.get("/sample/add?a=1&b=2")).json() == 3
    assert (await http.get("/sample/raw")).json() == "/wA="
    assert "given 2 times" in (await http.get("/sample/add?a=1&a=2")).json()["detail"]
    for path in ("/sample/multiply?a=1&b=2", "/sample/erase"):
        response = await http.get(path)
        assert (response.status_code, response.headers["allow"]) == (405, "POST")
        assert "POST" in response.json()["detail"] and "read_only" in response.json()["detail"]
    for method in ("HEAD", "PUT", "DELETE", "OPTIONS"):
        assert (await http.request(method, "/sample/facts")).status_code == 405
    assert probe.log == []


async def test_a_trailing_slash_is_served(http):
    assert (await http.post("/sample/add/", json={"a": 1})).json() == 1
    assert (await http.get("/healthz/")).status_code == 200


async def test_every_refusal_is_a_problem(http):
    for method, path, code in [
        ("GET", "/a/b/c/d", "not-found"),
        ("GET", "/.well-known/nothing", "not-found"),
        ("POST", "/sample/agent.json", "method-not-allowed"),
        ("POST", "/sample", "skill-not-found"),
        ("GET", "/nobody/agent.json", "agent-not-found"),
    ]:
        response = await http.request(method, path)
        assert (response.headers["content-type"], response.json()["code"]) == (
            "application/problem+json",
            code,
        )


async def test_a_question_outside_a_task_names_the_way_to_answer(http):
    problem = (await http.post("/sample/greet")).json()
    assert (problem["status"], problem["code"]) == (409, "input-required")
    assert "Prefer: respond-async" in problem["detail"]


async def test_progress_is_dropped_unless_a_stream_is_asked_for(http):
    assert (await http.post("/sample/work")).json() == "done"


async def test_a_problem_s_text_cannot_forge_a_header(web):
    def refuse(name: str) -> None:
        raise Problem(409, headers={"x-name": name, name: "x", "content-length": "0"})

    http = await web(Agent("a", skills=[refuse]))
    response = await http.post("/a", json={"name": "é\r\nset-cookie: x"})
    assert response.headers["x-name"] == "%C3%A9%0D%0Aset-cookie: x"
    assert "set-cookie" not in response.headers
    assert response.json()["status"] == 409


@skill(content_types={"accepts": ["image/*"], "produces": ["image/png"]})
def flip(label: str, image: bytes) -> bytes:
    return label.encode() + image[::-1]


@skill(content_types={"accepts": ["text/plain"], "produces": ["text/html", "application/json"]})
def bold(text: str) -> str:
    return f"<b>{text}</b>"


async def test_skills_that_accept_and_produce_other_types(web):
    http = await web(Agent("a", skills=[flip, bold]))
    raw = {"content": b"\x00\xff", "headers": {"content-type": "image/jpeg"}}
    response = await http.post("/a/flip?label=x", **raw)
    assert (response.headers["content-type"], response.content) == ("image/png", b"x\xff\x00")
    as_json = await http.post(
        "/a/flip", json={"label": "", "image": "AP8="}, headers={"accept": "application/json"}
    )
    assert as_json.json() == "/wA="

    page = await http.post(
        "/a/bold", content=b"\xe9", headers={"content-type": "text/plain; charset=latin-1"}
    )
    assert (page.headers["content-type"], page.text) == ("text/html; charset=utf-8", "<b>é</b>")
    assert page.headers["content-security-policy"] == "sandbox"
    liked = await http.post("/a/bold", json={"text": "x"}, headers={"accept": "text/html;q=0.1, */*;q=0.5"})
    assert json.loads(liked.text) == "<b>x</b>"


async def test_negotiation_that_fails_lists_what_is_on_offer(web):
    http = await web(Agent("a", skills=[flip, bold]))
    unsupported = await http.post("/a/flip?label=x", content=b"x", headers={"content-type": "text/csv"})
    assert (unsupported.status_code, unsupported.json()["accepts"]) == (415, ["application/json", "image/*"])
    unacceptable = await http.post("/a/flip", json={}, headers={"accept": "application/xml"})
    assert (unacceptable.status_code, unacceptable.json()["produces"]) == (
        406,
        ["image/png", "application/json"],
    )
    for charset, status in (("utf-8", 400), ("ascii", 400), ("klingon", 415), ("zlib", 415)):
        headers = {"content-type": f"text/plain; charset={charset}"}
        assert (await http.post("/a/bold", content=b"\xe9", headers=headers)).status_code == status
