"""Origins, signatures and retries, without a network."""

import time

import pytest
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from agentserve.core.problems import Problem, SetupError
from agentserve.tasks.webhooks.keys import Keys, new_secret
from agentserve.tasks.webhooks.origins import AllowedOrigins
from agentserve.tasks.webhooks.sender import Retries

ALLOWED = AllowedOrigins(["https://Hooks.example/", "https://*.team.example", "http://[::1]:8080"])


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example",
        "HTTPS://HOOKS.example:443/a?b=c%20d",
        "https://a.b.team.example/",
        "http://[::1]:8080/x",
    ],
)
def test_allowed_urls(url):
    assert ALLOWED.check(url).scheme == url.partition(":")[0].lower()


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("http://hooks.example/secret", 403),
        ("https://hooks.example:444/secret", 403),
        ("https://hooks.example.other.example/secret", 403),
        ("https://team.example/secret", 403),
        ("https://myteam.example/secret", 403),
        ("https://*.team.example/secret", 400),
        ("https://hooks.example@other.example/secret", 400),
        ("https://me:secret@hooks.example/", 400),
        ("https://other.example\\.team.example/secret", 400),
        ("https://hooks.example/secret\r\nx: y", 400),
        ("https://hooks.example/secret\n", 400),
        ("https://hooks.example/secret, https://hooks.example/b", 400),
        ("https://hooks.example:99999/secret", 400),
        ("https://hooks.example:0/secret", 400),
        ("https://hooks.example/" + "secret" * 400, 400),
        ("hooks.example/secret", 400),
    ],
)
def test_refused_urls(url, status):
    with pytest.raises(Problem) as caught:
        ALLOWED.check(url)
    assert caught.value.status == status
    assert "secret" not in caught.value.detail


@pytest.mark.parametrize(
    "entry", ["hooks.example", "https://hooks.example/path", "https://a@b", "ftp://a", "http://*"]
)
def test_an_entry_that_is_no_origin_stops_start_up(entry):
    with pytest.raises(SetupError, match="--webhook-origins"):
        AllowedOrigins([entry])


def test_during_rotation_either_secret_verifies_and_old_headers_decrypt():
    old, new = new_secret(), new_secret()
    both = Keys([new, old])
    headers = both.sign("msg_1", time.time(), b'{"a":1}')
    assert Verifier(old).verify(b'{"a":1}', headers) == Verifier(new).verify(b'{"a":1}', headers) == {"a": 1}
    with pytest.raises(WebhookVerificationError):
        Verifier(new).verify(b'{"a":2}', headers)
    sealed = Keys([old]).seal({"authorization": "Bearer t"})
    assert both.unseal(sealed) == {"authorization": "Bearer t"}
    with pytest.raises(ValueError, match="--webhook-secret"):
        Keys([new]).unseal(sealed)


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "a pass phrase that is long but not base64", "é" * 40])
def test_a_weak_secret_is_refused_without_being_repeated(secret):
    with pytest.raises(SetupError, match="openssl rand") as caught:
        Keys([secret])
    assert secret not in str(caught.value)


def test_waits_double_up_to_an_hour_and_heed_the_receiver():
    retries = Retries(attempts=5000, first_wait=1)
    assert [retries.wait(failures, 0) for failures in (1, 2, 5)] == pytest.approx([1, 2, 16], rel=0.21)
    assert (retries.wait(4000, 0), retries.wait(1, 90), retries.wait(1, 1e9)) == (3600, 90, 3600)
