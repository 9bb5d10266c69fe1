"""Steps' values keep their types."""

import enum
import json
import subprocess
import sys
import threading
import time
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path, PurePosixPath
from typing import Generic, NamedTuple, TypeVar
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import sqlalchemy
import sqlmodel
from dateutil import tz
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, HttpUrl, RootModel, Secret, SecretStr, TypeAdapter
from pydantic_core import core_schema
from sqlalchemy.ext.mutable import MutableList

from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.recording.snapshots import freeze, thaw
from tests.support.step_values import (
    REMEDY,
    Access,
    Box,
    Colour,
    Crossed,
    Opaque,
    Point,
    assert_same,
    subclassed,
    values,
)

T = TypeVar("T")


class Tone(enum.StrEnum):
    DRY = "dry"


class Page(BaseModel, Generic[T]):
    items: list[T] = Field(alias="Items")


@dataclass(frozen=True, slots=True)
class Hit:
    tone: Tone
    tags: list[str] = field(default_factory=list)


class Pair(NamedTuple):
    left: int
    right: Hit


@pytest.mark.parametrize(
    "value",
    [
        Page[Hit](Items=[Hit(Tone.DRY)]),
        RootModel[list[int]]([1]),
        Pair(2**70, Hit(Tone.DRY, ["a"])),
        {1: {Decimal("1E-9")}, (2, 3): [uuid4(), Path("a"), timedelta(1), datetime(2026, 1, 1, tzinfo=UTC)]},
        ip_network("10.0.0.0/8"),
        Counter("aab"),
        SecretStr("hush"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    back = thaw(freeze(value))
    assert back == value and type(back) is type(value)


@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner),
        max_leaves=8,
    )
)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(thaw(freeze(value))) == repr(value)


def test_a_type_that_has_changed_is_noticed():
    frozen = freeze(Hit(Tone.DRY))
    assert thaw(frozen.replace(b'"tags"', b'"dropped"')) == Hit(Tone.DRY)
    with pytest.raises(TypeError, match="needs the field 'tone'"):
        thaw(frozen.replace(b'"tone"', b'"mood"'))
    with pytest.raises(LookupError, match="Miss"):
        thaw(frozen.replace(b'"Hit"', b'"Miss"'))


def test_arguments_are_compared_as_data():
    assert digest([{"a": 1, "b": {8, 0}}, object()]) == digest([{"b": {0, 8}, "a": 1}, object()])
    assert (
        len({digest(value) for value in (1, "1", [1], Hit(Tone.DRY), Hit(Tone.DRY, ["a"]), Path("a"))}) == 6
    )


def whole(value):
    warnings = []
    back = thaw(freeze(value, warnings.append))
    assert warnings == []
    return back


def with_loss(value, loss):
    warnings = []
    back = thaw(freeze(value, warnings.append))
    (warning,) = warnings
    assert loss in warning and REMEDY.search(warning)
    return back


@settings(max_examples=400)
@given(values)
def test_a_value_comes_back_whole_or_the_remedy_is_named(value):
    complaints = []
    try:
        frozen = freeze(value, complaints.append)
    except TypeError as error:
        complaints.append(str(error))
    else:
        assert b"\n" not in frozen and frozen.isascii()
        back = thaw(frozen)
        if not complaints:
            assert_same(value, back)
    for complaint in complaints:
        assert REMEDY.search(complaint)
        # Only what the strategy includes for being unrecordable.
        assert any(
            cause in complaint
            for cause in ("Opaque", "lock", "function", "Summer", "more than data", "factory", "note")
        )


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Slotted(str):
    __slots__ = ("language", "unset")


@dataclass
class Lazy:
    name: str
    later: int = field(init=False)

    @cached_property
    def lock(self):
        return threading.Lock()


class Counted(BaseModel):
    count: int
    seen: list[str] = []
    _double: int = 0

    def model_post_init(self, context):
        self.count += 1
        self.seen.append("init")
        self._double = 2


def zero():
    return 0


@pytest.mark.parametrize(
    "value",
    [
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        TypeAdapter(datetime).validate_python("2026-01-01T00:00:00-03:30"),
        datetime(2026, 1, 1, tzinfo=tz.UTC),
        datetime(2026, 1, 1, tzinfo=tz.tzoffset("Ship", 60)),
        defaultdict(zero, a=1),
        [Decimal("-sNaN7"), -(10**5000), "\ud83d\ude00" + chr(0xD83D) + chr(0xDE00)],
        [HttpUrl("https://example.com"), Secret(3)],
        Crossed.model_construct(left=1, other=2),
        Page[int].model_construct(),
        Counted(count=1),
        np.mean([1, 2]),
        [np.zeros((), code)[()] for code in np.typecodes["All"]],
        [np.longlong(1), np.longdouble(1) / 3, np.str_("a\0"), np.bytes_(b""), np.void(b"ab")],
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array([(1, [2])], np.dtype([(("title", "n"), "i1"), ("items", object)], align=True)),
        np.rec.array([(1, 2.5)]),
        np.rec.array([(1, 2.5)])[0],
    ],
    ids=lambda value: type(value).__name__,
)
def test_details_survive(value):
    assert_same(value, whole(value))


def test_values_behave_as_they_did():
    moment = whole(datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Paris")))
    assert (moment + timedelta(days=1)).isoformat() == "2027-03-28T09:00:00+02:00"
    assert whole(defaultdict(list, a=[1]))["b"] == []
    attributes = whole(Attributes(a=1))
    attributes.b = 2
    assert attributes == {"a": 1, "b": 2}
    text = Slotted("oui")
    text.language = "fr"
    assert whole(text).language == "fr" and not hasattr(whole(text), "unset")
    array = whole(np.broadcast_to(np.arange(2), (2, 2)))
    array[0, 0] = 7
    assert array.tolist() == [[7, 1], [0, 1]]
    assert whole(np.ones((2, 3), order="F")).flags.f_contiguous


def test_unset_fields_stay_unset_and_cached_properties_are_computed_again():
    lazy = Lazy("a")
    assert not lazy.lock.locked()
    back = whole(lazy)
    assert vars(back) == {"name": "a"} and not back.lock.locked()


def test_attributes_that_are_not_fields_are_kept():
    box = Box(1)
    box.note = {"seen": {2}}
    assert_same(box, whole(box))


def test_private_attributes_are_set_up_anew():
    counted = Counted(count=1)
    counted._double = 5
    assert whole(counted)._double == 2


class Rounded:
    def __init__(self, amount):
        self.amount = amount

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        dump = core_schema.plain_serializer_function_ser_schema(lambda value: round(value.amount))
        return core_schema.no_info_plain_validator_function(cls, serialization=dump)


def test_a_loss_that_is_tolerated_is_warned_of_once():
    assert with_loss([defaultdict(lambda: 0, a=1)] * 2, "factory") == [{"a": 1}] * 2
    moment = datetime(2026, 7, 1, tzinfo=tz.gettz("Europe/Paris"))
    assert with_loss(moment, "fixed offset").isoformat() == moment.isoformat()
    assert type(with_loss(subclassed({"a": 1}, lock=threading.Lock()), "plain dict")) is dict
    assert with_loss(Rounded(1.4), "changed").amount == 1
    assert whole(Rounded(1)).amount == 1


def test_a_link_back_to_the_parent_is_dropped():
    parent = Box([Box(1), Box(2)])
    for child in parent.content:
        child.parent = parent
    assert with_loss(parent, "'parent'") == parent


class Hostile(UserDict):
    def __getattribute__(self, name):
        raise SystemExit


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": [0, Box(Opaque())]}, "at result['a'][1].content, of type Opaque,"),
        (lambda: subclassed([], lock=threading.Lock()), "at result.lock, of type lock,"),
        (lambda: np.ma.array([1], mask=[True]), "MaskedArray"),
        (lambda: time.gmtime(0), "struct_time"),
        (lambda: [Hostile()], "at result[0], of type Hostile, raised SystemExit"),
        (circular, "contains itself"),
    ],
)
def test_a_refusal_gives_the_type_the_place_and_the_remedy(make, message):
    with pytest.raises(TypeError, match=REMEDY) as caught:
        freeze(make())
    assert message in str(caught.value)


def define():
    @dataclass
    class Local:
        number: int

    return Local


def test_the_newest_class_of_a_name_wins():
    first = define()
    frozen = freeze(first(1))
    assert type(thaw(frozen)) is first
    second = define()
    assert type(thaw(frozen)) is second
    assert with_loss([first(1), second(2)], "Several classes") == [second(1), second(2)]


def test_a_generic_model_is_made_again():
    frozen = freeze(Page[Tone](Items=[Tone.DRY]))
    assert thaw(frozen.replace(b'"Page[Tone]"', b'"Page[Gone]"')) == Page[Tone](Items=[Tone.DRY])


def test_a_field_may_be_renamed_if_its_alias_is_the_old_name():
    frozen = freeze(Page[int](Items=[1]))
    assert thaw(frozen.replace(b'"items"', b'"Items"')).items == [1]


@pytest.mark.parametrize("tag", ["value", "fields", "builtins.str", "builtins.object"])
@pytest.mark.parametrize("callee", [["io", "FileIO"], ["os", "mkdir"]])
def test_a_record_cannot_call_what_it_names(tag, callee, tmp_path):
    file = str(tmp_path / "made")
    content = {"value": file, "fields": {"file": file, "mode": "w"}}.get(tag, [file, "w"])
    with pytest.raises((LookupError, TypeError, ValueError)):
        thaw(json.dumps([tag, content, callee, []]).encode())
    assert list(tmp_path.iterdir()) == []


HOME = b'"tests.support.step_values"'


@pytest.mark.parametrize(
    ("frozen", "value"),
    [
        (b'["fields",{"x":1,"y":["bytes","YQ=="]},[%b,"Point"],[]]' % HOME, Point(1, b"a")),
        (
            b'["fields",{"content":["dict",[[1,["deque",[2]]]],"dict"]},[%b,"Box"],[]]' % HOME,
            Box({1: deque([2])}),
        ),
        (b'["fields",{"left":null,"right":null,"more":1},[%b,"Crossed"],["more"]]' % HOME, Crossed(more=1)),
        (b'["value",3,[%b,"Access"]]' % HOME, Access(3)),
        (b'["value",["tuple",[1,2]],[%b,"Colour"]]' % HOME, Colour.MIXED),
        (b'["dict",[["a",2],["b",1]],"Counter"]', Counter("aab")),
        (b'["dict",[["a",1]],"OrderedDict"]', OrderedDict(a=1)),
        (b'["value","2027-03-27T09:00:00Z",["datetime","datetime"]]', datetime(2027, 3, 27, 9, tzinfo=UTC)),
        (b'["value","1.50",["decimal","Decimal"]]', Decimal("1.50")),
        (b'["value","h",["pydantic.types","SecretStr"]]', SecretStr("h")),
        (b'["value","a",["pathlib","PurePosixPath"]]', PurePosixPath("a")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_records_of_the_first_release_are_read(frozen, value):
    back = thaw(frozen)
    assert back == value and type(back) is type(value)


def test_no_optional_library_is_imported_for_other_values():
    program = (
        "import datetime, sys; from agentserve.tasks.workflow.recording import exceptions, snapshots as s;"
        "s.thaw(s.freeze([datetime.datetime.now()]));"
        "print({'numpy', 'pandas', 'sqlalchemy', 'dateutil'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


class Table(sqlmodel.SQLModel, registry=sqlalchemy.orm.registry()):
    pass


class Team(Table, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    heroes: list["Hero"] = sqlmodel.Relationship(back_populates="team")


class Hero(Table, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    name: str
    age: int = 30
    powers: list[str] = sqlmodel.Field([], sa_type=MutableList.as_mutable(sqlalchemy.JSON()))
    team_id: int | None = sqlmodel.Field(None, foreign_key="team.id")
    team: Team | None = sqlmodel.Relationship(back_populates="heroes")


@pytest.fixture
def session():
    engine = sqlmodel.create_engine("sqlite://")
    Table.metadata.create_all(engine)
    with sqlmodel.Session(engine) as session:
        yield session
    engine.dispose()


@pytest.fixture
def hero(session):
    """Saved, and expired by the commit."""
    session.add(hero := Hero(name="Ada", team=Team()))
    session.commit()
    return hero


def save(row, session):
    """The table's content once the row has been committed in a new session."""
    session.close()
    with sqlmodel.Session(session.bind) as other:
        other.add(row)
        other.commit()
        return [(each.id, each.name, each.age, each.powers) for each in other.exec(sqlmodel.select(Hero))]


@pytest.mark.parametrize("detached", [False, True])
def test_a_saved_row_can_be_changed_and_saved(hero, session, detached):
    if detached:
        session.refresh(hero, ["id", "name", "age", "powers", "team_id"])
        session.close()
    back = whole(hero)
    assert back.model_dump() == hero.model_dump()
    back.name = "Grace"
    back.powers.append("flight")
    assert save(back, session) == [(1, "Grace", 30, ["flight"])]


def test_an_unsaved_row_is_inserted(hero, session):
    assert save(whole(Hero(id=7, name="Grace")), session) == [(1, "Ada", 30, []), (7, "Grace", 30, [])]


def test_pending_changes_stay_pending(hero, session):
    hero.age = 31
    back = whole(hero)
    assert hero in session.dirty
    assert save(back, session) == [(1, "Ada", 31, [])]


def test_a_pending_change_of_key_updates_the_same_row(hero, session):
    session.refresh(hero)
    hero.id = 9
    assert save(whole(hero), session) == [(9, "Ada", 30, [])]


def test_a_row_that_cannot_be_loaded_is_refused(hero, session):
    session.close()
    with pytest.raises(TypeError, match=r"Hero, is a row .* session\.refresh"):
        freeze(hero)


def test_a_loaded_relationship_is_dropped_and_loads_again(hero, session):
    assert hero.team.id == 1
    back = with_loss(hero, "relationship 'team'")
    session.close()
    session.add(back)
    assert back.team.id == 1


def test_a_row_recorded_by_the_first_release_can_be_saved(hero, session):
    fields = {"id": 1, "name": "Ada", "age": 30, "powers": ["list", []], "team_id": 1}
    back = thaw(json.dumps(["fields", fields, [__name__, "Hero"], []]).encode())
    back.age = 31
    assert save(back, session) == [(1, "Ada", 31, [])]
