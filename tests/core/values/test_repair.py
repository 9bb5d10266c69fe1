"""Values that the quick serialiser fails on are mended, or refused by their path."""

import base64
import enum
import io
import json
import tempfile
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    RootModel,
    SerializeAsAny,
    WrapSerializer,
    computed_field,
    create_model,
    model_serializer,
)
from typing_extensions import TypedDict

from agentserve import Agent
from agentserve.core.values.encoder import ValueEncoder, to_json
from agentserve.testing import TestClient

HALF, MENDED = "a\ud83d", "a\ufffd"


class Text(str):
    pass


class Colour(enum.Enum):
    RED = "red"


class Said(BaseModel, extra="allow"):
    text: str = Field(serialization_alias="Text")
    more: Any = None


class Cited(Said):
    source: bytes = b"\xff"
    token: str = Field("secret", exclude=True)

    @computed_field
    def length(self) -> int:
        return len(self.text)


class Counts(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, int]


class NamedCounts(Counts):
    name: str = "a"


class User(BaseModel):
    name: str
    age: int = 0

    @cached_property
    def initial(self):
        return "a"


class Admin(User):
    password: str = "secret"


class Wrapped(BaseModel):
    name: str

    @model_serializer(mode="wrap")
    def _tagged(self, write):
        return {"tagged": write(self)}


class Link(BaseModel):
    next: "Link | None" = None
    held: Any = None


class Lazy(BaseModel):
    numbers: Iterable[int]
    text: str


class Late(BaseModel, defer_build=True):
    blob: bytes


@dataclass
class Line:
    text: str
    ratio: float = 0


class Pair(NamedTuple):
    text: str


class Entry(TypedDict):
    text: str


def sent(annotation, value):
    encoder = ValueEncoder(annotation)
    written = json.loads(encoder.write(value))
    jsonschema.validate(written, encoder.schema)
    return written


def refusal(annotation, value):
    with pytest.raises(ValueError) as raised:
        ValueEncoder(annotation).write(value)
    return str(raised.value)


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, HALF, MENDED),
        (str, Text(HALF), MENDED),
        (str, "\ud83d\ude00 \ude00\ud83d", "\U0001f600 \ufffd\ufffd"),
        (str, "\ufffd" * 3, "\ufffd" * 3),
        (Annotated[str, Field(max_length=2)], HALF, MENDED),
        (int | str | None, HALF, MENDED),
        (dict[str, int], {HALF: 1}, {MENDED: 1}),
        (dict[str, int] | str, {HALF: 1}, {MENDED: 1}),
        (dict, {HALF: [HALF], 1: Colour.RED}, {MENDED: [MENDED], "1": "red"}),
        (OrderedDict[str, str], OrderedDict({HALF: HALF}), {MENDED: MENDED}),
        (defaultdict[str, str], defaultdict(str, {HALF: HALF}), {MENDED: MENDED}),
        (tuple[set[str], deque[str], bytes], ({HALF}, deque([HALF]), b"\xff"), [[MENDED], [MENDED], "/w=="]),
        (dict[tuple[int, int], str], {(1, 2): HALF}, {"1,2": MENDED}),
        (Iterable[str], [HALF], [MENDED]),
        (Sequence[str], (HALF,), [MENDED]),
        (Pair, Pair(HALF), [MENDED]),
        (Entry, {"text": HALF}, {"text": MENDED}),
        (Line | User, Line(HALF, 0.5), {"text": MENDED, "ratio": 0.5}),
        (RootModel[list[str]], RootModel[list[str]]([HALF]), [MENDED]),
        (Wrapped, Wrapped(name=HALF), {"tagged": {"name": MENDED}}),
        (
            Said,
            Said.model_construct(text=HALF, more={HALF: HALF}, **{HALF: HALF}),
            {"Text": MENDED, "more": {MENDED: MENDED}, MENDED: MENDED},
        ),
    ],
    ids=ascii,
)
def test_a_lone_surrogate_is_sent_as_the_replacement_character(declared, annotation, value, expected):
    assert sent(annotation if declared else Any, value) == expected


def test_so_is_one_that_a_serialiser_returns():
    assert sent(Annotated[int, PlainSerializer(lambda _: HALF)], 1) == MENDED
    assert (
        sent(Annotated[int, PlainSerializer(lambda _: HALF, Annotated[str, Field(max_length=2)])], 1)
        == MENDED
    )


def test_a_model_that_a_serialiser_returns_is_whole():
    annotation = Annotated[int, PlainSerializer(lambda _: {"users": [User.model_construct()]})]
    assert refusal(annotation, 1).startswith("at /users/0/name ")


def test_a_stream_goes_on_after_half_a_character():
    async def words() -> AsyncIterator[str]:
        for word in ("a", "\ud83d", "b"):
            yield word

    with TestClient(Agent("a", skills=[words])) as client:
        assert list(client.stream("words")) == ["a", "\ufffd", "b"]


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Iterable[int] | str], Lazy])
def test_a_second_try_loses_nothing_of_an_iterator(annotation):
    value = {"numbers": iter([1, 2]), "text": HALF}
    assert sent(annotation, Lazy(**value) if annotation is Lazy else value) == {
        "numbers": [1, 2],
        "text": MENDED,
    }


def test_any_iterable_may_stand_for_a_declared_one():
    assert sent(Iterable[str], {"a": 1}) == ["a"]


def test_an_iterator_that_fails_is_not_sent_in_part():
    assert "ZeroDivisionError" in refusal(dict, {"numbers": (1 / number for number in (1, 0))})


def test_a_users_validator_runs_once():
    seen = []
    noted = AfterValidator(lambda text: seen.append(text) or text)
    assert sent(tuple[Annotated[str, noted], int], (HALF, "1")) == [MENDED, 1]
    assert seen == [MENDED]


def test_a_model_that_is_built_late_is_sent_undeclared():
    assert to_json([Late.model_construct(blob=b"\xff")]) == b'[{"blob":"/w=="}]'


@pytest.mark.parametrize("annotation", [list[Said], list[Said | User], Sequence[Said | None]])
def test_the_fields_of_a_subclass_are_sent_where_extras_are_allowed(annotation):
    assert sent(annotation, [Said(text="a"), Cited(text="b", other=1)]) == [
        {"Text": "a", "more": None},
        {"Text": "b", "more": None, "other": 1, "source": "/w==", "length": 1},
    ]


def test_and_are_hidden_elsewhere():
    assert sent(User, Admin(name="a")) == {"name": "a", "age": 0}
    assert sent(User, Admin(name=HALF)) == {"name": MENDED, "age": 0}
    assert sent(Counts, NamedCounts(tea=1)) == {"tea": 1}


@pytest.mark.parametrize("annotation", [list[User], list[User | Line], list[SerializeAsAny[User]], Any])
def test_a_required_field_that_was_left_out_is_named(annotation):
    user = User.model_construct()
    assert user.initial  # which takes a place in its `__dict__`
    assert refusal(annotation, [user]).startswith(f"at /0/name is a value of type {__name__}.User. It lacks")


@pytest.mark.parametrize(
    "annotation", [Any, dict[str, dict], dict[str, dict[int | str, str]], dict[str, dict[int, str]]]
)
def test_keys_that_are_written_alike_may_not_lose_a_value(annotation):
    said = refusal(annotation, {"in": {1: "a", "1": "b"}})
    assert said.startswith("at /in")
    assert "keys that differ as text" in said


@pytest.mark.parametrize("annotation", [Any, dict, dict[int | str, str], dict[int, str]])
def test_keys_that_are_written_alike_for_one_value_are_written_once(annotation):
    assert ValueEncoder(annotation).write({1: "a", "1": "a"}) == b'{"1":"a"}'


def test_nor_may_keys_that_differ_only_in_their_surrogates_lose_a_value():
    assert "keys that differ as text" in refusal(dict[str, int], {chr(0xD83D): 1, chr(0xD83E): 2})


@pytest.mark.parametrize(
    ("annotation", "value", "start"),
    [
        (list[Said], [Said(text="a", more={"x": [object()]})], "at /0/more/x/0 is a value of type object. "),
        (Any, [Said(text="a", other=object())], "at /0/other is a value of type object. "),
        (
            list[Said],
            [Cited(text="a").model_copy(update={"source": 1})],
            "at /0/source is a value of type int. ",
        ),
        (
            dict[str, Line],
            {"a": Line("a", float("inf"))},
            "at /a/ratio is a value of type float. JSON cannot",
        ),
        (Any, {"a": Line("a", "1")}, "at /a/ratio is a value of type str. "),
        (list[Line | int], [Line(1)], "at /0/text is a value of type int. "),
        (
            list[Annotated[int, PlainSerializer(lambda _: None, int)]],
            [1],
            "at /0 is a value of type NoneType. ",
        ),
        (list[User], [{"age": 1}], "at /0/name is a value of type dict. It lacks"),
        (Literal["a"], "b", "at the top level is a value of type str. Input should be 'a'. Send what"),
        (Any, {"a\n": {frozenset(): 1}}, "at /a\\n is a value of type frozenset. It is a key"),
    ],
)
def test_a_refusal_has_the_path_and_the_type(annotation, value, start):
    assert refusal(annotation, value).startswith(start)


@pytest.mark.parametrize("annotation", [Link, Any])
@pytest.mark.parametrize("field", ["next", "held"])
def test_a_model_that_holds_itself_is_refused(annotation, field):
    link = Link()
    setattr(link, field, link if field == "next" else [link, link])
    assert "It holds itself" in refusal(annotation, link)


def test_a_fault_deep_inside_undeclared_models_is_found_without_retrying_each_level():
    value = object()
    for _ in range(30):
        value = Link(held=value)
    assert refusal(Any, value).startswith(f"at {'/held' * 30} is a value of type object")


def test_a_value_nested_beyond_the_stack_is_refused():
    value = []
    for _ in range(5000):
        value = [value]
    assert "nested too deeply" in refusal(Any, value)


@pytest.mark.parametrize(
    "kind", [Iterable[int] | Iterable[str], list[int] | list[str], Sequence[int] | list[str]]
)
def test_an_iterator_is_whole_for_each_branch_of_a_union(kind):
    assert ValueEncoder(dict[str, kind]).write({"letters": iter("ab")}) == b'{"letters":["a","b"]}'


class Box(BaseModel):
    parsed: BaseModel


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (User(name=HALF), {"name": MENDED, "age": 0}),
        (Said(text="a", other=b"\xff"), {"Text": "a", "more": None, "other": "/w=="}),
        (RootModel[list[int]]([1]), [1]),
        (Box(parsed=Wrapped(name="a")), {"parsed": {"tagged": {"name": "a"}}}),
    ],
    ids=ascii,
)
def test_bare_base_model_means_any_model(model, expected):
    for annotation in (BaseModel, BaseModel | None, str | BaseModel, BaseModel | Line):
        assert sent(annotation, model) == expected
    assert sent(Box, Box(parsed=model)) == {"parsed": expected}
    assert sent(Any, {"box": Box(parsed=model)}) == {"box": {"parsed": expected}}


def test_but_does_not_uncover_what_an_earlier_choice_hides():
    assert sent(User | BaseModel, Admin(name="a")) == {"name": "a", "age": 0}


def test_nor_take_a_dict():
    assert "Send a model" in refusal(BaseModel, {"a": 1})
    assert refusal(Box, Box(parsed={"a": 1})).startswith("at /parsed ")


@pytest.mark.parametrize("kind", ["model", "dataclass"])
def test_a_base_without_fields_hides_those_of_a_subclass_with_one_warning(kind, caplog):
    parent, made = ((BaseModel,), lambda cls: cls) if kind == "model" else ((), dataclass)

    @made
    class Base(*parent):
        pass

    @made
    class Child(Base):
        secret: str = "a"

    assert sent(Base, Base()) == {}
    assert sent(SerializeAsAny[Base], Child()) == {"secret": "a"}
    assert not caplog.messages
    assert sent(list[Base], [Child(), Child()]) == [{}, {}]
    assert sent(tuple[Base, str], (Child(), HALF)) == [{}, MENDED]
    (warning,) = caplog.messages
    assert "Child" in warning
    assert "SerializeAsAny[Base]" in warning


HANDED_ON = WrapSerializer(lambda value, write: write(value))


@pytest.mark.parametrize("annotation", [Any, bytes, bytes | None])
def test_the_handler_of_a_serialiser_follows_the_rules(annotation):
    assert sent(Annotated[annotation, HANDED_ON], b"abc") == "YWJj"


def test_bytes_that_a_serialiser_has_encoded_are_not_encoded_again():
    assert sent(Annotated[bytes, PlainSerializer(lambda data: (base64.b64encode(data),))], b"abc") == ["YWJj"]


@pytest.mark.parametrize("annotation", [Any, Iterable[str]])
@pytest.mark.parametrize("text", ["a", HALF], ids=ascii)
@pytest.mark.parametrize(
    "serialiser",
    [
        PlainSerializer(lambda items: items),
        PlainSerializer(lambda items: list(items)),
        PlainSerializer(lambda items: list(items), list[str]),
        PlainSerializer(lambda items: (item for item in items)),
        HANDED_ON,
    ],
)
def test_a_second_try_loses_nothing_of_an_iterator_that_a_serialiser_gets(annotation, text, serialiser):
    if text == HALF and annotation is not Any:
        annotation = Iterable[Any]
    model = create_model("Holder", held=Annotated[annotation, serialiser])
    written = sent(tuple[model, Said], (model(held=iter([text])), Cited(text="a")))
    assert written[0] == {"held": [text.replace(HALF, MENDED)]}


FILES = {
    "StringIO": io.StringIO,
    "BytesIO": io.BytesIO,
    "text": lambda: tempfile.TemporaryFile("w+"),  # noqa: SIM115
    "binary": tempfile.TemporaryFile,
    "named": lambda: tempfile.NamedTemporaryFile("w+"),  # noqa: SIM115
}


@pytest.mark.parametrize("annotation", [Any, list, list[str], Iterable[str], list[int] | list[str], bytes])
@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_was_just_written_or_is_closed_is_refused(kind, annotation):
    with FILES[kind]() as file:
        file.write("a" if hasattr(file, "encoding") else b"a")
        said = [refusal(dict[str, annotation], {"file": file})]
    for text in (*said, refusal(dict[str, annotation], {"file": file})):
        assert text.startswith("at /file is a value of type ")
        assert "getvalue()" in text
        assert "agentserve.File" in text


@pytest.mark.parametrize("buffer", [io.BytesIO(b"a"), io.StringIO("a")])
def test_so_is_an_undeclared_buffer_at_its_start(buffer):
    assert "getvalue()" in refusal(dict, {"file": buffer})


@pytest.mark.parametrize("annotation", [list[str], Iterable[str]])
@pytest.mark.parametrize("skip", [None, next, lambda file: file.readline()])
@pytest.mark.parametrize("kind", ["StringIO", "text"])
def test_a_text_file_stands_for_its_remaining_lines_where_they_are_declared(kind, skip, annotation):
    with FILES[kind]() as file:
        file.write("a\nb\n")
        file.seek(0)
        if skip:
            skip(file)
        assert sent(tuple[annotation, Said], (file, Cited(text="a")))[0] == ["a\n", "b\n"][bool(skip) :]


def test_a_file_behind_a_serialiser_is_refused_by_its_path():
    assert refusal(list[Annotated[Any, HANDED_ON]], [io.BytesIO()]).startswith(
        "at /0 is a value of type _io."
    )


def test_a_serialiser_may_give_a_tuple_for_a_key():
    assert sent(dict[Annotated[int, PlainSerializer(lambda key: (key, key))], int], {1: 2}) == {"1,1": 2}
