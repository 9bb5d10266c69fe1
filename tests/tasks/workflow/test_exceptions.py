"""Steps' exceptions keep their class, message and plain attributes."""

import asyncio
import io
import json
import subprocess
import threading
import urllib.error
from dataclasses import dataclass
from decimal import Decimal

import httpx
import pytest
from hypothesis import given
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from agentserve import AgentNotFound, Problem
from agentserve.tasks.workflow.recording.exceptions import freeze, thaw
from tests.support.step_values import values


def replayed(error):
    frozen = freeze(error)
    assert b"\n" not in frozen and len(frozen) <= 2**20
    return thaw(frozen)


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


class Declined(Exception):
    made = 0

    def __new__(cls, card, *, amount):
        Declined.made += 1
        return super().__new__(cls)

    def __init__(self, card, *, amount):
        Declined.made += 1
        super().__init__(f"{card} was declined")
        self.amount = amount


class Slotted(Exception):
    __slots__ = ("code", "empty", "unset")

    def __init__(self, code):
        self.code, self.empty = code, None


@dataclass(frozen=True)
class Short(Exception):
    missing: int


class Late(Problem, TimeoutError):
    pass


class Both(ValueError, OSError):
    pass


def upstream(kind):
    problem = kind(429, "Slow down.", headers={"Retry-After": "1"}, limits={"calls": [1]})
    problem.upstream = "agent://example.com/shop"
    return problem


@pytest.mark.parametrize(
    ("error", "names"),
    [
        (Declined("visa", amount=Decimal("1.50")), "amount"),
        (Slotted(3), "code empty"),
        (Short(2), "missing"),
        (OSError("plain"), "errno filename"),
        (OSError(2, "No such file", "a", None, "b"), "errno strerror filename filename2"),
        (BlockingIOError(11, "Full", 5), "characters_written"),
        (KeyError(("a", 1)), ""),
        (raised(b"a\xff".decode), "encoding object start end reason"),
        (raised(json.loads, "[\n1,"), "msg doc pos lineno colno"),
        (raised(compile, "1 +", "file", "eval"), "msg lineno text"),
        (raised(getattr, 1, "gone"), "name"),
        (subprocess.CalledProcessError(2, ["ls"], b"out", b"err"), "returncode cmd stdout stderr"),
        (asyncio.CancelledError("why"), ""),
        (SystemExit(3), "code"),
        (StopIteration(4), "value"),
        (upstream(Problem), "status code title detail upstream extensions headers"),
        (upstream(Late), "status upstream extensions headers errno"),
        (AgentNotFound("No such agent."), "status code detail"),
        (Both("two bases"), ""),
        (PydanticCustomError("odd", "{n} is odd", {"n": 1}), "type context"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_comes_back_as_it_was(error, names):
    back = replayed(error)
    assert (type(back), str(back), back.args) == (type(error), str(error), error.args)
    assert vars(back) == vars(error)
    for name in names.split():
        assert getattr(back, name) == getattr(error, name)


def test_no_constructor_runs():
    error, made = Declined("visa", amount=1), Declined.made
    assert replayed(error).amount == 1 and Declined.made == made


@given(values)
def test_any_argument_leaves_the_message_alone(value):
    error = ValueError("failed", value)
    back = replayed(error)
    assert isinstance(back, ValueError) and str(back) == str(error) and back.args[0] == "failed"


class Connection:
    host = "db"
    password = "hunter2"

    def describe(self):
        return "db, port 5432"


class Lost(Exception):
    def __init__(self, show):
        self.connection, self.show = Connection(), show

    def __str__(self):
        if self.show == "method":
            return self.connection.describe()
        return self.show.format(self.connection)


@pytest.mark.parametrize("show", ["lost {0.host}", "lost {0}", "lost {0!r}"])
def test_a_message_from_an_unrecordable_attribute_keeps_the_exact_class(show):
    error = Lost(show)
    back = replayed(error)
    assert type(back) is Lost and str(back) == str(error)
    assert b"hunter2" not in freeze(error)


def test_a_message_that_cannot_be_computed_again_takes_a_subclass():
    once = replayed(Lost("method"))
    for back in (once, replayed(once)):
        assert type(back).__bases__ == (Lost,) and type(back).__name__ == "Lost"
        assert str(back) == "db, port 5432" and back.connection.host == "db"


def test_a_failed_http_call_keeps_its_response_and_no_credentials():
    request = httpx.Request("POST", "https://example.com/a", headers={"X-Key": "hush"}, content="hush")
    response = httpx.Response(404, request=request, headers={"Set-Cookie": "hush"}, text="No such thing")
    error = raised(response.raise_for_status)
    back = replayed(error)
    assert type(back) is httpx.HTTPStatusError and str(back) == str(error)
    assert (back.response.status_code, back.response.text, back.request.method) == (
        404,
        "No such thing",
        "POST",
    )
    assert back.response.is_client_error
    assert b"hush" not in freeze(error) and b"aHVzaA" not in freeze(error)
    with pytest.raises(
        AttributeError, match=r"Request .* no 'headers'\. Catch the exception inside the step"
    ):
        _ = back.request.headers


def test_recording_does_not_read_a_stream():
    class Body(io.BytesIO):
        text = property(lambda self: self.read().decode())

    error = urllib.error.HTTPError("https://example.com", 404, "Not Found", {}, Body(b"body"))
    back = replayed(error)
    assert (type(back), back.code, str(back)) == (urllib.error.HTTPError, 404, str(error))
    assert error.read() == b"body"


def test_only_the_unrecordable_part_of_a_container_is_replaced():
    back = replayed(Problem(409, "Busy.", held={"by": ["ada", threading.Lock()]}, tries=2))
    assert back.extensions["tries"] == 2 and back.extensions["held"]["by"][0] == "ada"


def test_notes_and_a_bounded_chain_of_causes_are_kept():
    error, cause = ValueError("outer"), KeyError("inner")
    error.add_note("while paying")
    error.__cause__, cause.__cause__ = cause, error
    back = replayed(error)
    assert back.__notes__ == ["while paying"] and repr(back.__cause__) == "KeyError('inner')"
    chain = [back]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    assert len(chain) == 9


class Failures(ExceptionGroup):
    def __new__(cls, errors, code):
        return super().__new__(cls, f"code {code}", errors)


@pytest.mark.parametrize("count", [2, 5000])
def test_a_group_can_be_split(count):
    error = ExceptionGroup("many", [*map(ValueError, range(count)), Failures([Short(1)], 7)])
    assert str(replayed(error)) == str(error)
    caught = []
    try:
        raise replayed(error)
    except* ValueError as group:
        caught.append(group.exceptions[1].args)
    except* Short as group:
        caught.append(group.subgroup(Short) is not None)
    assert caught == [(1,), True]


def test_a_group_keeps_its_shape():
    error = BaseExceptionGroup("all", [asyncio.CancelledError(), Failures([Short(1)], 7)])
    back = replayed(error)
    assert type(back) is BaseExceptionGroup and list(map(type, back.exceptions)) == [
        asyncio.CancelledError,
        Failures,
    ]
    assert back.exceptions[1].message == "code 7" and back.exceptions[1].exceptions == (Short(1),)


class Order(BaseModel):
    count: int = Field(gt=0)
    lines: list[int]
    name: str
    code: str

    @field_validator("name")
    @classmethod
    def known(cls, name):
        raise ValueError("unknown name")

    @field_validator("code")
    @classmethod
    def even(cls, code):
        raise PydanticCustomError("odd", "{code} is odd", {"code": code})


@pytest.mark.parametrize(
    "error",
    [
        raised(Order.model_validate, {"count": 0, "lines": ["x", None], "name": "a", "code": "1"}),
        raised(Order.model_validate_json, '{"lines": 1}'),
        raised(Order.model_validate_json, "{"),
    ],
)
def test_a_validation_error_keeps_its_faults(error):
    back = replayed(error)
    assert type(back) is ValidationError and (back.title, str(back)) == (error.title, str(error))
    assert back.json(include_input=False) == error.json(include_input=False)
    assert back.errors()[0]["input"] == error.errors()[0]["input"]


def test_a_validation_error_about_an_unrecordable_input_keeps_its_message():
    error = raised(Order.model_validate, Connection())
    back = replayed(error)
    assert isinstance(back, ValidationError) and str(back) == str(error)
    assert back.errors(include_input=False) == error.errors(include_input=False)


def test_input_that_a_model_hides_is_not_stored():
    class Login(BaseModel):
        model_config = ConfigDict(hide_input_in_errors=True)
        pin: int

    error = raised(Login.model_validate, {"pin": "hush"})
    assert str(replayed(error)) == str(error) and b"hush" not in freeze(error)


def test_absurd_attributes_are_cut():
    error, shared = ValueError("big"), []
    for _ in range(100):
        shared = [shared, shared]
    vars(error).update(text="x" * 10**7, numbers=list(range(10**6)), shared=shared, status=404)
    back = replayed(error)
    assert (type(back), str(back), back.status, back.text[:3]) == (ValueError, "big", 404, "xxx")


def test_a_decoding_error_far_into_its_input_keeps_its_message():
    error = raised((b"a" * 10**6 + b"\xff").decode)
    back = replayed(error)
    assert isinstance(back, UnicodeDecodeError) and (str(back), back.start) == (str(error), 10**6)


def test_an_exception_that_resists_is_still_recorded():
    class Hostile(Exception):
        def __str__(self):
            raise SystemExit

        def __getattribute__(self, name):
            raise RuntimeError

    assert type(replayed(Hostile())) is Hostile


def test_only_the_exception_s_own_class_must_still_exist():
    error = ValueError("outer")
    error.__cause__ = error.inner = Short(1)
    back = thaw(freeze(error).replace(b'"Short"', b'"Gone"'))
    assert str(back) == "outer" and back.__cause__ is None
    with pytest.raises(LookupError, match="Gone"):
        thaw(freeze(Short(1)).replace(b'"Short"', b'"Gone"'))
    with pytest.raises(TypeError, match="no longer an exception"):
        thaw(freeze(Short(1)).replace(b'"Short"', b'"Connection"'))


def test_a_class_with_the_name_of_one_of_its_bases_keeps_the_others():
    made = type("Short", (Short, KeyError), {"__module__": Short.__module__})
    assert isinstance(back := replayed(made(1)), Short) and isinstance(back, KeyError)


def test_a_class_that_this_process_never_made_comes_back_as_a_namesake():
    made = type("NoSuchKey", (KeyError,), {"__module__": "cloud.made_at_run_time"})
    error = thaw(freeze(made("a")).replace(b"NoSuchKey", b"NoSuchBucket"))
    assert (type(error).__name__, type(error).__bases__[0], error.args) == ("NoSuchBucket", KeyError, ("a",))
