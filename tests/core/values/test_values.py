import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, JsonValue, computed_field

from agentserve import Problem
from agentserve.core.values import jsontext, saved
from agentserve.core.values.decoder import ValueDecoder
from agentserve.core.values.encoder import ValueEncoder, to_json, to_plain
from agentserve.core.values.parameters import values_from_text

finite = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**200), 2**200) | finite | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=12,
)


@dataclass
class Inner:
    blob: bytes
    ratio: float


class Everything(BaseModel):
    number: int
    inner: Inner
    blobs: Sequence[bytes]
    by_number: dict[int, bytes]
    price: Decimal
    moment: datetime
    clock: time
    day: date
    span: timedelta
    uuid: UUID
    either: int | str
    type: Annotated[float, Field(ge=0)]
    default: bytes | None


READER, WRITER = ValueDecoder(Everything), ValueEncoder(Everything)


@examples(max_examples=60)
@given(
    st.builds(
        Everything,
        number=st.integers(-(2**300), 2**300),
        inner=st.builds(Inner, ratio=finite),
        blobs=st.lists(st.binary(), max_size=2),
        price=st.decimals(allow_nan=False, allow_infinity=False),
        span=st.timedeltas(timedelta(days=-999), timedelta(days=999)),
        type=st.floats(0, 1e300),
    )
)
def test_typed_values_round_trip_and_satisfy_their_schema(value):
    text = WRITER.write(value)
    assert READER.read(text, "It") == value
    assert len(text.decode().splitlines()) == 1
    jsonschema.Draft202012Validator(WRITER.schema, format_checker=jsonschema.FormatChecker()).validate(
        json.loads(text)
    )


@given(json_values)
def test_untyped_values_round_trip(value):
    assert repr(jsontext.loads(to_json(value))) == repr(value)


@given(json_values, st.integers(1, 4))
def test_depth_is_measured_without_parsing(value, limit):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return 0 if inner is None else 1 + max(map(depth, inner), default=0)

    nested = ['"]\\', value, "[[[[[{"]
    assert jsontext.deeper_than(json.dumps(nested).encode(), limit) == (depth(nested) > limit)


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    anything: Any = None

    @computed_field
    @property
    def digest(self) -> bytes:
        return b"\xff\x00"


def test_bytes_are_standard_base64_wherever_they_hide():
    hidden = {"list": [b"\xff\x00"], "model": Loose(anything=Inner(b"\xff\x00", 1), more=b"\xff\x00")}
    assert to_plain(hidden) == {
        "list": ["/wA="],
        "model": {"anything": {"blob": "/wA=", "ratio": 1.0}, "more": "/wA=", "digest": "/wA="},
    }
    assert [ValueDecoder(bytes).read(text, "It") for text in (b'"/wA="', b'"_wA"')] == [b"\xff\x00"] * 2
    assert ValueDecoder(Base64Bytes).read(b'"/wA="', "It") == b"\xff\x00"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, math.inf),
        (Any, [Inner(b"", math.nan)]),
        (Loose, Loose(anything=math.nan)),
        (JsonValue, {"a": math.nan}),
        (Inner, Inner("not bytes", "not a float")),
        (Loose, "not a model"),
        (int, None),
        (Annotated[int, Field(gt=0)], 0),
        (str, None),
        (Annotated[str, Field(max_length=2)], "long"),
        (Annotated[str, Field(max_length=2)] | int, "long"),
        (Annotated[str | list[str], Field(max_length=2)], "long"),
    ],
)
def test_output_that_would_break_its_schema_is_an_error(annotation, value):
    with pytest.raises(ValueError):
        ValueEncoder(annotation).write(value)


def test_the_word_nan_is_only_text():
    assert ValueEncoder(str).write("NaN or Infinity") == b'"NaN or Infinity"'


@pytest.mark.parametrize("annotation", [str, str | Inner])
@pytest.mark.parametrize("text", ["é\u2028\x85", "half \ud800", "\ufffd\ufffd\ufffd", '"\n'])
def test_text_is_written_alike_whatever_is_declared(annotation, text):
    assert ValueEncoder(annotation).write(text) == to_json(text)


def test_an_aliased_model_travels_by_its_alias():
    class Aliased(BaseModel):
        full_name: str = Field(alias="fullName")

    assert ValueEncoder(Aliased).write({"full_name": "Ada"}) == b'{"fullName":"Ada"}'
    assert list(ValueEncoder(Aliased).schema["properties"]) == ["fullName"]


def test_pointers_name_places_in_the_input_not_branches_of_a_union():
    with pytest.raises(Problem) as raised:
        ValueDecoder(dict[str, list[Inner | int]]).read(b'{"a/b": [1, {"blob": ""}]}', "It")
    assert {error["pointer"] for error in raised.value.errors} == {"/a~1b/1/ratio", "/a~1b/1"}


def test_a_refusal_is_small_however_many_faults_there_are():
    with pytest.raises(Problem) as raised:
        ValueDecoder(list[int]).read(json.dumps(["secret"] * 1000).encode(), "It")
    assert len(raised.value.errors) == 20
    assert "secret" not in json.dumps(raised.value.to_dict())


class Query(BaseModel):
    text: str
    number: int | None
    choice: Literal[1, 2]
    tags: list[str]
    sizes: list[int] | None
    inner: Inner


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("text", ["007"], "007"),
        ("text", ["null"], "null"),
        ("number", ["7"], 7),
        ("number", ["null"], None),
        ("choice", ["2"], 2),
        ("tags", ["1"], ["1"]),
        ("tags", ["a", "b"], ["a", "b"]),
        ("tags", ['["a"]'], ["a"]),
        ("sizes", ["1"], [1]),
        ("sizes", ["1", "2"], [1, 2]),
        ("inner", ['{"ratio": 1}'], {"ratio": 1}),
    ],
)
def test_text_is_read_by_declared_type(name, texts, value):
    assert values_from_text(ValueDecoder(Query).schema, [(name, text) for text in texts]) == {name: value}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(encoding):
    assert saved.read_json('{"é": 1}\r\n'.encode(encoding), "It") == {"é": 1}
    assert saved.read_pem("# é\r\n-----BEGIN\r\n".encode(encoding)).endswith("\r\n-----BEGIN\r\n")
    assert saved.read_text("é\r\n".encode(encoding), "It", encoding) == "é\r\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_with_no_label_is_refused_and_not_garbled(encoding):
    with pytest.raises(
        Problem, match=r"It is UTF-32, or UTF-16 with no byte-order mark\. Save it as UTF-8\."
    ):
        saved.read_text("A=1".encode(encoding), "It")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_stands_in_for_a_label(encoding):
    assert saved.read_text("\ufeffé\r\n".encode(encoding), "It") == "é\r\n"


def test_text_that_is_labelled_utf_8_is_only_ever_that():
    assert saved.read_text(b"a\0b\0", "It", "UTF-8") == "a\0b\0"
    with pytest.raises(Problem, match="not valid UTF-8"):
        saved.read_text("ab".encode("utf-16"), "It", "UTF-8")


@pytest.mark.parametrize("half", [b"\\ud800", b"\xed\xa0\x80"])
def test_a_file_with_half_a_surrogate_pair_is_refused_by_line(half):
    with pytest.raises(Problem, match="line 2"):
        saved.read_json(b'[\n"%b"]' % half, "It")


@pytest.mark.parametrize("read", [saved.read_json, saved.read_text])
def test_a_file_in_a_legacy_encoding_is_refused_by_line(read):
    with pytest.raises(Problem, match=r"not valid UTF-8 \(line 2\)"):
        read('{\n"é": 1}'.encode("latin-1"), "It")
