"""Values that a step might return, and a comparison that is stricter than `==`."""

import array
import enum
import re
import threading
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pydantic import BaseModel, ConfigDict, Field, SecretStr

# Every refusal and warning ends with a sentence that says what to do.
REMEDY = re.compile(r"\. (Return|Use|Make|Call|Give) .*\.$")


class Colour(enum.Enum):
    RED = 1
    MIXED = (1, 2)
    OPAQUE = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclass
class Box:
    content: Any


@dataclass(frozen=True, slots=True)
class Sealed:
    content: Any


class Crossed(BaseModel):
    model_config = ConfigDict(extra="allow")
    left: Any = Field(None, alias="right")
    right: Any = Field(None, alias="left")


class Summer(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=1) + self.dst(moment)

    def dst(self, moment):
        return timedelta(hours=bool(moment and 3 < moment.month < 11))

    def tzname(self, moment):
        return "Summer"


class Opaque:
    pass


def _subclass(base):
    def refuse(self, *args):
        raise AssertionError("a subclass's constructor has had its turn")

    name = f"Own{base.__name__.title()}"
    globals()[name] = type(name, (base,), {"__module__": __name__, "__new__": refuse, "__init__": refuse})
    return globals()[name]


_SUBCLASSES = {base: _subclass(base) for base in (dict, list, set, tuple, frozenset, str, int, float, bytes)}


def subclassed(content, **attributes):
    """An instance of a subclass of the content's type, with attributes of its own."""
    base = type(content)
    value = base.__new__(_SUBCLASSES[base], content)
    if base in (dict, list, set):
        base.__init__(value, content)
    vars(value).update(attributes)
    return value


def _noted(value, note):
    value.note = note
    return value


def _objects(items):
    value = np.empty(len(items), object)
    for index, item in enumerate(items):
        value[index] = item
    return value


_text = st.text(max_size=5) | st.text("a\n\ud83d\ude00", max_size=3)
_offsets = st.timedeltas(timedelta(hours=-23), timedelta(hours=23))
_zones = st.one_of(
    st.sampled_from([None, UTC, ZoneInfo("Europe/Paris"), ZoneInfo("Australia/Lord_Howe"), Summer()]),
    st.builds(timezone, _offsets),
    st.builds(timezone, _offsets, st.just("Ship")),
)
_keys = st.one_of(st.integers(), _text, st.booleans(), st.dates(), st.tuples(st.integers(), st.binary()))
_dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
_arrays = arrays.arrays(
    _dtypes | arrays.array_dtypes(allow_subarrays=True, max_size=2),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
_leaves = st.one_of(
    st.none() | _keys | st.floats() | st.binary(),
    st.decimals() | st.fractions() | st.complex_numbers() | st.uuids() | st.timedeltas(),
    st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1), timezones=_zones),
    st.times(timezones=_zones),
    st.builds(bytearray, st.binary()) | st.builds(UserString, _text) | st.builds(SecretStr, _text),
    st.builds(range, st.integers(), st.integers(), st.integers(1, 3)),
    st.builds(re.compile, st.sampled_from(["a+", b"\\d"]), st.sampled_from([0, re.I, re.M | re.S])),
    st.builds(array.array, st.sampled_from("bid"), st.lists(st.integers(0, 9))),
    st.sampled_from([*Colour, Access(0), Access(3), Access(9), PurePosixPath("a/b"), 10**1000]),
    st.builds(Counter, st.lists(_keys, max_size=3)),
    _arrays,
    _arrays.map(lambda value: value.T[..., ::2] if value.ndim else value),
    _dtypes.flatmap(lambda dtype: arrays.arrays(dtype, ())).map(lambda value: value[()]),
    st.sampled_from([Opaque(), threading.Lock(), len]),
)


def _containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(_keys, inner, max_size=3)
    sets = st.sets(_keys, max_size=3) | st.frozensets(_keys, max_size=3)
    plain = st.one_of(lists, dicts, sets, lists.map(tuple))
    return st.one_of(
        plain,
        st.builds(subclassed, plain | _text | st.integers() | st.floats() | st.binary(), note=inner),
        st.builds(deque, lists, st.none() | st.integers(0, 4)),
        st.builds(defaultdict, st.sampled_from([None, list, Opaque, lambda: 0]), dicts),
        st.builds(OrderedDict, dicts) | st.builds(UserDict, dicts) | st.builds(ChainMap, dicts, dicts),
        st.builds(UserList, lists) | st.builds(SimpleNamespace, note=inner) | lists.map(_objects),
        st.builds(Point, inner, inner) | st.builds(Box, inner) | st.builds(Sealed, inner),
        st.builds(_noted, st.builds(Box, inner), inner),
        st.builds(Crossed, left=inner) | st.builds(Crossed, right=inner, more=inner),
    )


values = st.recursive(_leaves, _containers, max_leaves=5)

# What `==` overlooks, or cannot compare because of NaN.
_TRAITS = [
    (float | complex | Decimal | range | array.array | timezone, repr),
    (datetime | time, lambda value: (value.isoformat(), value.fold, value.tzinfo, value.tzname())),
    (defaultdict, lambda value: (value.default_factory, list(value.items()))),
    (dict, lambda value: list(value.items())),
    (deque, lambda value: (value.maxlen, list(value))),
    (set | frozenset, lambda value: sorted(value, key=ascii)),
    (BaseModel, lambda value: (value.model_fields_set, value.model_extra)),
    (Sealed, lambda value: value.content),
    (Box | SimpleNamespace | ChainMap | UserDict | UserList, lambda value: None),
]


def assert_same(a, b):
    """Equal, and of the same types and attributes all the way down."""
    assert type(a) is type(b)
    if isinstance(a, type | enum.Enum):
        assert a == b  # early 3.11 makes a flag with unnamed bits anew each time
        return
    if isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.dtype.type, a.shape) == (b.dtype, b.dtype.type, b.shape)
        if a.dtype.names:
            assert_same([a[name] for name in a.dtype.names], [b[name] for name in b.dtype.names])
        elif a.dtype.char in "gG":  # their bytes include padding
            assert np.array_equal(a, b, equal_nan=True)
        elif a.dtype.hasobject:
            assert_same(a.tolist(), b.tolist())
        else:
            assert a.tobytes() == b.tobytes()
    elif isinstance(a, list | tuple):
        assert len(a) == len(b)
        for left, right in zip(a, b, strict=True):
            assert_same(left, right)
    elif traits := next((traits for kinds, traits in _TRAITS if isinstance(a, kinds)), None):
        assert_same(traits(a), traits(b))
    else:
        assert a == b
    if getattr(a, "__dict__", None) or getattr(b, "__dict__", None):
        assert_same(sorted(vars(a).items()), sorted(vars(b).items()))
