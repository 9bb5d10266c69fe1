import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentserve.client.errors import InvalidUri
from agentserve.client.uris import AgentUri, did_web_url

RESEARCHER = "did:web:example.com:agent:researcher"
ENCODED = "did%3Aweb%3Aexample.com%3Aagent%3Aresearcher"
ARTICLE = AgentUri(did=RESEARCHER, segments=("get-article",))
ARTICLE_BY_DOI = AgentUri(did=RESEARCHER, segments=("get-article",), query=(("doi", "10.1234/example"),))

DRAFT_EXAMPLES = {
    "agent://example.com/planning/gen-iti?city=Paris": AgentUri(
        "example.com", None, ("planning", "gen-iti"), (("city", "Paris"),)
    ),
    "agent://planner.example.com/claude?text=Hello": AgentUri(
        "planner.example.com", None, ("claude",), (("text", "Hello"),)
    ),
    "agent+https://example.com/assistants/chatgpt?query=hello": AgentUri(
        "example.com", None, ("assistants", "chatgpt"), (("query", "hello"),), binding="https"
    ),
    "agent+https://example.com/my-agent?message=hello": AgentUri(
        "example.com", None, ("my-agent",), (("message", "hello"),), binding="https"
    ),
    "agent+grpc://inference.example.com/model/predict": AgentUri(
        "inference.example.com", None, ("model", "predict"), binding="grpc"
    ),
    "agent+local://examplelocalagent": AgentUri("examplelocalagent", binding="local"),
    "agent+local://did%3Akey%3Az6Mk.../capability": AgentUri(
        did="did:key:z6Mk...", segments=("capability",), binding="local"
    ),
    f"agent://{ENCODED}/get-article": ARTICLE,
    f"agent://{RESEARCHER}/get-article": ARTICLE,
    f"agent://{ENCODED}/get-article?doi=10.1234/example": ARTICLE_BY_DOI,
    f"agent://{RESEARCHER}/get-article?doi=10.1234/example": ARTICLE_BY_DOI,
    "agent://example.com/my-agent": AgentUri("example.com", None, ("my-agent",)),
    "agent://example.com/my-agent/hello": AgentUri("example.com", None, ("my-agent", "hello")),
    "agent://example.com:9090/my-agent": AgentUri("example.com", 9090, ("my-agent",)),
    "agent://planner.example.com/": AgentUri("planner.example.com", None, ("",)),
    "agent://translator.example.com/translate": AgentUri("translator.example.com", None, ("translate",)),
}


@pytest.mark.parametrize("text", DRAFT_EXAMPLES)
def test_every_example_in_the_draft_parses(text):
    assert AgentUri.parse(text) == DRAFT_EXAMPLES[text]
    assert str(AgentUri.parse(text)) == text.replace(RESEARCHER, ENCODED)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("AGENT+WSS://Example.COM:/A", "agent+wss://example.com/A"),
        ("agent://[2001:DB8:0::1]:0443/a", "agent://[2001:db8::1]:443/a"),
        ("agent://h/größe?q=a+b%2Bc&flag#x", "agent://h/gr%C3%B6%C3%9Fe?q=a%20b%2Bc&flag=#x"),
        ("agent://did:web:h%3A8443:a", "agent://did%3Aweb%3Ah%253A8443%3Aa"),
        ("agent://did:8443/a", "agent://did:8443/a"),
        ("agent://h/a%2Fb", "agent://h/a%2Fb"),
    ],
)
def test_the_canonical_form(text, canonical):
    assert str(AgentUri.parse(text)) == canonical


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("https://example.com/a", "agent+https://"),
        ("agent:example.com", "the form is"),
        ("agent+1x://h", "the form is"),
        ("agent:///a", "no host"),
        ("agent://h:http/a", "a port is a number"),
        ("agent://h:65536", "at most 65535"),
        ("agent://::1/a", "brackets"),
        ("agent://[fe80::1%25eth0]/a", "no IPv6 address"),
        ("agent://h/a b", "%20"),
        ("agent://h/a\n", "%0A"),
        ("agent://h/100%", "%25"),
        ("agent://h/%ff", "not UTF-8"),
        ("agent://h/\udcff", "write"),
        ("agent://a%2Fb/c", "cannot hold '/'"),
        ("agent://a@b@h", "%40"),
        ("agent://did:web:", "did:method:identifier"),
        (None, "is text"),
    ],
)
def test_a_fault_is_named(text, cause):
    with pytest.raises(InvalidUri) as raised:
        AgentUri.parse(text)
    assert cause in raised.value.detail
    assert isinstance(raised.value, ValueError)


def test_an_error_does_not_repeat_a_password():
    with pytest.raises(InvalidUri) as raised:
        AgentUri.parse("agent+mqtt://me:hunter2@broker:x/a")
    assert "hunter2" not in str(raised.value)


def test_did_web_urls():
    assert did_web_url("did:web:example.com") == "https://example.com/.well-known/did.json"
    assert did_web_url("did:web:example.com%3A8443:a:b") == "https://example.com:8443/a/b/did.json"
    for did in ("did:web:a%40b", "did:web:a%2Fb", "did:web:h:..", "did:web:h%3A99999"):
        with pytest.raises(InvalidUri):
            did_web_url(did)


TEXT = st.text(max_size=8)
HOSTS = st.from_regex(r"[a-z0-9é][a-z0-9.-]{0,12}", fullmatch=True) | st.ip_addresses().map(str)
DIDS = st.from_regex(r"did:[a-z]{1,4}(:([A-Za-z0-9._-]|%3A){1,6}){1,3}", fullmatch=True)
COMMON = {
    "segments": st.lists(TEXT, max_size=4).map(tuple),
    "query": st.lists(st.tuples(TEXT, TEXT), max_size=3).map(tuple),
    "fragment": st.none() | TEXT,
    "binding": st.none() | st.from_regex(r"[a-z][a-z0-9-]{0,5}", fullmatch=True),
    "userinfo": st.sampled_from([None, "", "me", "me:p%40ss"]),
}


@given(
    st.builds(AgentUri, host=HOSTS, port=st.none() | st.integers(0, 65535), **COMMON)
    | st.builds(AgentUri, did=DIDS, **COMMON)
)
@settings(max_examples=200)
def test_a_uri_survives_the_round_trip(uri):
    assert str(uri).isascii()
    assert AgentUri.parse(str(uri)) == uri


@given(st.text("ad:i/?#[]@%3A1.é= ", max_size=16))
@settings(max_examples=300)
def test_any_text_is_refused_or_settles(text):
    try:
        uri = AgentUri.parse("agent://" + text)
    except InvalidUri:
        return
    assert AgentUri.parse(str(uri)) == uri


def test_a_brokers_password_is_not_in_a_uris_repr():
    assert "hunter2" not in repr(AgentUri.parse("agent+mqtt://ada:hunter2@broker/a"))
