"""What the libraries of a typical project hand to a skill is sent faithfully, or refused with path, type and remedy."""

import array
import asyncio
import dataclasses
import fractions
import json
import sqlite3
import uuid
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import date, datetime, timedelta
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import anthropic.types
import attrs
import jsonschema
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import sqlalchemy as sa
from anthropic._models import construct_type
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ParsedChatCompletion
from pydantic import BaseModel, PlainSerializer, WrapSerializer
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlmodel import Field, SQLModel

from agentserve import Agent, Context, Depends, Event, Image, Problem
from agentserve.core.definition.catalog import Catalog
from agentserve.core.values.encoder import ValueEncoder
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.proto.text import proto
from agentserve.testing import TestClient


class Refused(NamedTuple):
    path: str
    type: str
    remedy: str


class Case(NamedTuple):
    declared: Any
    make: Callable[[], Any]
    sent: Any  # where it is declared
    undeclared: Any = ...  # in a dict, if that differs


class Tables(SQLModel, registry=orm.registry()):
    pass


class KnightBase(Tables):
    name: str
    age: int = 0


class Knight(KnightBase, table=True):
    id: int | None = Field(default=None, primary_key=True)
    secret: str = "hidden"


class KnightPublic(KnightBase):
    id: int


class Party(BaseModel):
    knights: list[Knight]


class Base(orm.DeclarativeBase):
    pass


class Team(Base):
    __tablename__ = "team"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    motto: orm.Mapped[str] = orm.mapped_column(deferred=True)
    players: orm.Mapped[list["Player"]] = orm.relationship(back_populates="team")


class Player(Base):
    __tablename__ = "player"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    team_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("team.id"))
    team: orm.Mapped[Team] = orm.relationship(back_populates="players")


class Note(orm.MappedAsDataclass, Base):
    __tablename__ = "note"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True, init=False)
    text: orm.Mapped[str]


class PlayerOut(BaseModel, from_attributes=True):
    id: int


class TeamOut(BaseModel, from_attributes=True):
    id: int
    players: list[PlayerOut]


@attrs.define
class Slotted:
    x: int
    blob: bytes = b"\xff"


@attrs.define(slots=False)
class Unslotted:
    x: int


@dataclasses.dataclass
class Score:
    count: int
    best: float
    passed: bool
    vector: list[float]
    size: tuple[int, int]
    seen: datetime | None


@dataclasses.dataclass
class Seat:
    knight: Knight


class Passed(BaseModel):
    plain: Annotated[Any, PlainSerializer(lambda value: value)] = None
    wrap: Annotated[Any, WrapSerializer(lambda value, write: write(value))] = None
    beside: Annotated[Any, WrapSerializer(lambda value, _: value)] = None


class AnyModel(BaseModel):
    parsed: BaseModel


class Plain:
    pass


opened = ExitStack()  # what a case leaves open until its call has ended


def session() -> orm.Session:
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False})
    opened.callback(engine.dispose)
    Tables.metadata.create_all(engine)
    Base.metadata.create_all(engine)
    return opened.enter_context(orm.Session(engine))


def saved(row, close=False):
    db = session()
    db.add(row)
    db.commit()
    if close:
        db.close()
    return row


def queried(statement, close=False):
    db = orm.object_session(saved(Team(motto="go", players=[Player()])))
    db.add(Knight(name="a"))
    db.commit()
    db.expunge_all()
    row = db.scalars(statement).one()
    if close:
        db.close()
    return row


def rows(text="select 1 as a, 'x' as b"):
    return session().execute(sa.text(text))


def sqlite_rows():
    opened.callback((db := sqlite3.connect(":memory:", check_same_thread=False)).close)
    db.row_factory = sqlite3.Row
    return db.execute("select 1 as a, 'x' as b")


def not_awaited():
    opened.callback((coroutine := asyncio.sleep(0)).close)
    return coroutine


def cycle():
    ring = {"next": []}
    ring["next"] += [ring, ring]
    return ring


def knight(**options):
    return saved(Knight(name="a"), **options)


KNIGHT = {"name": "a", "age": 0, "id": 1, "secret": "hidden"}
TEAM, PLAYER = {"id": 1, "motto": "go"}, {"id": 1, "team_id": 1}
CLOSED = "its session is closed. Before it closes, call session.refresh(row)"
HERE = __name__
BIG = 2**62 + 1
NOON = "2020-01-02T12:00:00"

# As compatible providers answer: no `created`, a reason and a tier that the SDK does not list, and more fields.
COMPLETION = {
    "id": "c",
    "object": "chat.completion",
    "model": "m",
    "service_tier": "on_demand",
    "choices": [{"index": 0, "finish_reason": "eos", "message": {"role": "assistant", "reasoning": "hm"}}],
    "usage": {"prompt_tokens": 1, "cost": 0.5},
}
DELTA = {"id": "c", "object": "", "choices": [{"delta": {"content": "a", "tool_calls": [{"type": ""}]}}]}
MESSAGE = {
    "id": "m",
    "type": "message",
    "role": "assistant",
    "model": "another",
    "stop_reason": "unheard_of",
    "content": [
        {"type": "text", "text": "a"},
        {"type": "tool_use", "id": "t", "name": "f", "input": {"n": 1}},
        {"type": "new_block", "payload": [1]},
    ],
    "usage": {"input_tokens": 1},
}
EVENT = {"type": "message_delta", "delta": {"stop_reason": "unheard_of"}, "usage": {}, "more": 1}


def from_provider(kind, answer):
    """The SDK's own dump is the measure, and it has all that the provider sent."""

    def make():
        return (
            kind.construct(**answer) if isinstance(kind, type) else construct_type(value=answer, type_=kind)
        )

    assert make().to_dict(warnings=False) == answer
    return Case(kind, make, make().model_dump(mode="json", by_alias=True, warnings=False))


def from_langchain(declared, value):
    return Case(declared, lambda: value, value.model_dump(mode="json"))


CASES = {
    "numpy int": Case(int, lambda: np.int64(BIG), BIG),
    "numpy unsigned": Case(int, lambda: np.uint64(2**64 - 1), 2**64 - 1),
    "numpy bool": Case(int | bool, lambda: np.True_, True),
    "numpy float32": Case(float, lambda: np.float32(0.5), 0.5),
    "numpy float16": Case(float, lambda: np.float16(0.5), 0.5),
    "numpy longdouble": Case(float, lambda: np.longdouble(0.5), 0.5),
    "numpy complex": Case(
        float, lambda: np.complex64(1 + 2j), Refused("", "numpy.complex64", "declar"), "1+2j"
    ),
    "numpy clongdouble": Case(complex, lambda: np.clongdouble(1j), "1j"),
    "numpy str": Case(str, lambda: np.str_("a"), "a"),
    "numpy bytes": Case(bytes, lambda: np.bytes_(b"\xff"), "/w=="),
    "numpy NaN": Case(list[float], lambda: np.array([1, np.nan]), Refused("/1", "float", "Send None")),
    "numpy date": Case(date, lambda: np.datetime64("2020-01-02"), "2020-01-02"),
    "numpy datetimes": Case(
        list[datetime | None], lambda: np.array([NOON, "NaT"], "datetime64[ns]"), [NOON, None]
    ),
    "numpy nanoseconds": Case(Any, lambda: np.datetime64(NOON + ".000000001"), NOON + ".000000001"),
    "numpy timedelta": Case(timedelta, lambda: np.timedelta64(10**9, "ns"), "PT1S"),
    "numpy 0-d": Case(int, lambda: np.array(3), 3),
    "numpy vector": Case(list[float], lambda: np.array([1, 0.5], "float32"), [1.0, 0.5]),
    "numpy sequence": Case(Sequence[int], lambda: np.array([BIG]), [BIG]),
    "numpy n-d": Case(list[list[bool]], lambda: np.eye(2, dtype=bool), [[True, False], [False, True]]),
    "numpy structured": Case(
        list[dict[str, int | date]],
        lambda: np.array([(1, "2020-01-02")], [("n", "i4"), ("on", "M8[D]")]),
        [{"n": 1, "on": "2020-01-02"}],
    ),
    "numpy masked": Case(list[int | None], lambda: np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "numpy objects": Case(list, lambda: np.array([np.int8(1), {"a": b"\xff"}], object), [1, {"a": "/w=="}]),
    "numpy bad object": Case(list, lambda: np.array([1, Plain()]), Refused("/1", f"{HERE}.Plain", "a dict")),
    "numpy keys": Case(dict[int, int], lambda: {np.int64(BIG): np.int64(1)}, {str(BIG): 1}),
    "numpy in a dataclass": Case(
        Score,
        lambda: Score(np.int64(BIG), np.float32(0.5), np.True_, np.ones(1), np.array([1, 2]), pd.NaT),
        {"count": BIG, "best": 0.5, "passed": True, "vector": [1.0], "size": [1, 2], "seen": None},
    ),
    "pandas Timestamp": Case(datetime, lambda: pd.Timestamp(NOON, tz="UTC"), NOON + "Z"),
    "pandas nanoseconds": Case(Any, lambda: pd.Timestamp(NOON + ".000000001"), NOON + ".000000001"),
    "pandas Timedelta": Case(timedelta, lambda: pd.Timedelta(days=1), "P1D"),
    "pandas short Timedelta": Case(Any, lambda: pd.Timedelta(-1500), "-PT0.0000015S"),
    "pandas NA": Case(int | None, lambda: pd.NA, None),
    "pandas NaT": Case(datetime | None, lambda: pd.NaT, None),
    "pandas NaT for a time": Case(datetime, lambda: pd.NaT, Refused("", "NaTType", "declar"), None),
    "pandas Series": Case(
        list[int], lambda: pd.Series([BIG]), [BIG], Refused("", "pandas.Series", "series.tolist()")
    ),
    "pandas DataFrame": Case(
        list[str], lambda: pd.DataFrame({"a": [1]}), Refused("", "pandas.DataFrame", 'to_dict("records")')
    ),
    "pandas Index": Case(list[str], lambda: pd.Index(["a"]), ["a"]),
    "pandas array": Case(list[int | None], lambda: pd.array([1, None]), [1, None]),
    "pandas Period": Case(str, lambda: pd.Period("2020-01"), Refused("", "pandas.Period", "str(period)")),
    "pandas records": Case(
        list[dict[str, Any]],
        lambda: pd.DataFrame({"n": pd.array([1, None]), "at": pd.to_datetime([NOON, None])}).to_dict(
            "records"
        ),
        [{"n": 1, "at": NOON}, {"n": None, "at": None}],
    ),
    "pandas records with NaN": Case(
        list[dict],
        lambda: pd.DataFrame({"x": [1, None]}).to_dict("records"),
        Refused("/1/x", "float", "frame.astype(object).where(frame.notna(), None)"),
    ),
    "pandas records by the remedy": Case(
        list[dict],
        lambda: (
            (frame := pd.DataFrame({"x": [1, None]}))
            .astype(object)
            .where(frame.notna(), None)
            .to_dict("records")
        ),
        [{"x": 1.0}, {"x": None}],
    ),
    "pandas time keys": Case(dict, lambda: pd.Series([1], pd.to_datetime([NOON])).to_dict(), {NOON: 1}),
    "SQLModel new": Case(Knight, lambda: Knight(name="a"), KNIGHT | {"id": None}),
    "SQLModel committed": Case(Knight, knight, KNIGHT),
    "SQLModel in a list": Case(list[Knight], lambda: [knight()], [KNIGHT]),
    "SQLModel in a union": Case(Party | Knight | None, knight, KNIGHT),
    "SQLModel in a model": Case(Party, lambda: Party(knights=[knight()]), {"knights": [KNIGHT]}),
    "SQLModel as any model": Case(AnyModel, lambda: AnyModel(parsed=knight()), {"parsed": KNIGHT}),
    "SQLModel through serialisers": Case(
        Passed,
        lambda: Passed(plain=(knight(), Seat(knight())), wrap=knight(), beside=knight()),
        {"plain": [KNIGHT, {"knight": KNIGHT}], "wrap": KNIGHT, "beside": KNIGHT},
    ),
    "SQLModel closed in a serialiser": Case(
        Passed, lambda: Passed(wrap=[knight(close=True)]), Refused("/wrap/0/name", f"{HERE}.Knight", CLOSED)
    ),
    "sqlite3 Row": Case(dict, lambda: sqlite_rows().fetchone(), {"a": 1, "b": "x"}),
    "sqlite3 Row as a tuple": Case(
        tuple[int, str], lambda: sqlite_rows().fetchone(), [1, "x"], {"a": 1, "b": "x"}
    ),
    "sqlite3 cursor": Case(list[dict], sqlite_rows, [{"a": 1, "b": "x"}]),
    "SQLModel as its base": Case(KnightBase, knight, {"name": "a", "age": 0}, KNIGHT),
    "SQLModel as public": Case(KnightPublic, knight, {"name": "a", "age": 0, "id": 1}, KNIGHT),
    "SQLModel deferred": Case(
        Knight, lambda: queried(sa.select(Knight).options(orm.defer(Knight.age))), KNIGHT
    ),
    "SQLModel closed": Case(
        list[Knight], lambda: [knight(close=True)], Refused("/0/name", f"{HERE}.Knight", CLOSED)
    ),
    "SQLModel closed as public": Case(
        KnightPublic, lambda: knight(close=True), Refused("/name", f"{HERE}.Knight", CLOSED)
    ),
    "SQLModel deferred and closed": Case(
        Knight,
        lambda: queried(sa.select(Knight).options(orm.defer(Knight.age)), close=True),
        Refused("/age", f"{HERE}.Knight", "undefer()"),
    ),
    "SQLModel loaded and closed": Case(Knight, lambda: queried(sa.select(Knight), close=True), KNIGHT),
    "SQLAlchemy committed": Case(dict, lambda: saved(Team(motto="go", players=[Player()])), TEAM),
    "SQLAlchemy closed": Case(
        dict, lambda: saved(Team(motto="go"), close=True), Refused("/id", f"{HERE}.Team", CLOSED)
    ),
    "SQLAlchemy cycle": Case(
        Any,
        lambda: queried(sa.select(Team).options(orm.selectinload(Team.players).selectinload(Player.team))),
        TEAM | {"players": [PLAYER | {"team": TEAM}]},
    ),
    "SQLAlchemy lazy": Case(
        TeamOut, lambda: queried(sa.select(Team)), {"id": 1, "players": [{"id": 1}]}, TEAM
    ),
    "SQLAlchemy lazy and closed": Case(
        TeamOut,
        lambda: queried(sa.select(Team).options(orm.undefer(Team.motto)), close=True),
        Refused("/players", f"{HERE}.Team", "selectinload()"),
        TEAM,
    ),
    "SQLAlchemy dataclass": Case(dict, lambda: saved(Note("a")), {"id": 1, "text": "a"}),
    "SQLAlchemy Row": Case(dict[str, int | str], lambda: rows().one(), {"a": 1, "b": "x"}),
    "SQLAlchemy Row as a tuple": Case(tuple[int, str], lambda: rows().one(), [1, "x"], {"a": 1, "b": "x"}),
    "SQLAlchemy Row with a name twice": Case(
        dict, lambda: rows("select 1 as a, 2 as a").one(), Refused("", "sqlalchemy.engine.row.Row", "label()")
    ),
    "SQLAlchemy RowMapping": Case(dict, lambda: rows().mappings().one(), {"a": 1, "b": "x"}),
    "SQLAlchemy result": Case(list[dict], rows, [{"a": 1, "b": "x"}]),
    "SQLAlchemy scalars": Case(list[int], lambda: rows().scalars(), [1]),
    "attrs": Case(dict, lambda: Slotted(np.int8(1)), {"x": 1, "blob": "/w=="}),
    "attrs without slots": Case(dict[str, int], lambda: Unslotted(1), {"x": 1}),
    "openai usage": from_provider(
        CompletionUsage, {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    ),
    "openai completion": from_provider(ChatCompletion, COMPLETION),
    "openai parsed": from_provider(ParsedChatCompletion[PlayerOut], COMPLETION),
    "openai parsed as its base": from_provider(ParsedChatCompletion[PlayerOut], COMPLETION)._replace(
        declared=ChatCompletion
    ),
    "openai chunk": from_provider(ChatCompletionChunk, DELTA),
    "openai wrong type": from_provider(CompletionUsage, {"total_tokens": "3"})._replace(
        sent=Refused("/total_tokens", "str", "declar"),
        undeclared=CompletionUsage.construct(total_tokens="3").model_dump(warnings=False),
    ),
    "anthropic message": from_provider(anthropic.types.Message, MESSAGE),
    "anthropic event": from_provider(anthropic.types.RawMessageStreamEvent, EVENT),
    "langchain tool message": from_langchain(BaseMessage, ToolMessage("x", tool_call_id="1")),
    "langchain tool calls": from_langchain(
        BaseMessage, AIMessage("x", tool_calls=[{"name": "f", "args": {"n": 1}, "id": "1"}])
    ),
    "langchain chunk": from_langchain(BaseMessage, AIMessageChunk("x")),
    "langchain Document": Case(
        Document,
        lambda: Document("x", metadata={"score": np.float32(0.5)}),
        {"id": None, "metadata": {"score": 0.5}, "page_content": "x", "type": "Document"},
    ),
    "langchain Document for a list": Case(
        list,
        lambda: Document("x"),
        Refused("", "Document", "Put the model in one"),
        Document("x").model_dump(),
    ),
    "Pillow": Case(
        Image, lambda: PIL.Image.new("L", (1, 1)), Refused("", "PIL.Image.Image", "agentserve.Image(")
    ),
    "namedtuple": Case(tuple[int, int], lambda: namedtuple("Point", "x y")(1, 2), [1, 2]),
    "SimpleNamespace": Case(dict[str, int], lambda: SimpleNamespace(a=1), {"a": 1}),
    "Path": Case(Path, lambda: Path("a/b"), "a/b"),
    "PurePath": Case(PurePosixPath, lambda: PurePosixPath("a/b"), "a/b"),
    "UUID": Case(uuid.UUID, lambda: uuid.UUID(int=0), str(uuid.UUID(int=0))),
    "Fraction": Case(fractions.Fraction, lambda: fractions.Fraction(1, 3), "1/3"),
    "complex": Case(complex, lambda: 1 + 2j, "1+2j"),
    "array": Case(list[int], lambda: array.array("i", [1]), [1]),
    "memoryview": Case(bytes, lambda: memoryview(b"\xff"), "/w=="),
    "coroutine": Case(list[str], lambda: [not_awaited()], Refused("/0", "coroutine", "`await`")),
    "plain object": Case(dict, lambda: {"a/b": Plain()}, Refused("/a~1b", f"{HERE}.Plain", "Send a dict")),
    "cycle": Case(Any, cycle, Refused("/next/0", "dict", "without the reference")),
}


@pytest.fixture(scope="module")
def client():
    agent = Agent("libraries")
    for number, case in enumerate(CASES.values()):
        for skill in skills_for(case):
            agent.skill(skill, id=f"{skill.__name__}{number}", **getattr(skill, "options", {}))
    with TestClient(agent) as client:
        yield client


def skills_for(case):
    def result() -> case.declared:
        return case.make()

    def member() -> dict:
        return {"held": case.make()}

    def chunk() -> Iterator[case.declared]:
        yield case.make()

    async def emitted(ctx: Context) -> None:
        await ctx.emit(case.make())

    emitted.options = {"chunks": case.declared}
    return result, member, chunk, emitted


@pytest.fixture(autouse=True)
def closing():
    with opened:
        yield


def canonical(value):
    """Tells 1 from 1.0 and from True."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("place", ["result", "member", "chunk", "emitted"])
@pytest.mark.parametrize("name", CASES)
def test_a_value_is_sent_or_refused_with_its_remedy(client, caplog, name, place):
    case, skill = CASES[name], f"{place}{list(CASES).index(name)}"
    expected = case.undeclared if place == "member" and case.undeclared is not ... else case.sent

    def received():
        if place in ("chunk", "emitted"):
            (only,) = client.stream(skill)
            return only
        return client.call(skill)["held"] if place == "member" else client.call(skill)

    if not isinstance(expected, Refused):
        value = received()
        assert canonical(value) == canonical(expected)
        if place == "result":
            jsonschema.validate(value, ValueEncoder(case.declared).schema)
        return
    with pytest.raises(Problem, match="internal") as raised:
        received()
    path = "/held" * (place == "member") + expected.path or "the top level"
    said = str(raised.value.__cause__)
    assert f"at {path} is a value of type " in said
    assert f"{expected.type}. " in said
    assert expected.remedy in said
    assert said in caplog.text


def test_events_and_a_clients_parameters_follow_the_same_rules():
    def echo(value: Any) -> Any:
        return value

    assert Event.of("chunk", {"n": np.arange(2)}).data == b'{"n":[0,1]}'
    with TestClient(Agent("a", skills=[echo])) as client:
        assert client.call("echo", {"value": [np.int64(1), Unslotted(2), "\ud83d"]}) == [
            1,
            {"x": 2},
            "\ufffd",
        ]
        with pytest.raises(Problem, match=r"at /value/0 is a value of type pandas.DataFrame.*to_dict"):
            client.call("echo", {"value": [pd.DataFrame()]})


@pytest.mark.parametrize("task", [False, True])
def test_a_row_is_loaded_before_the_dependency_closes_its_session(task):
    agent = Agent("a")

    def database():
        with session() as db:
            yield db

    @agent.skill(task=task)
    def save(db: Annotated[orm.Session, Depends(database)]) -> Knight:
        db.add(row := Knight(name="a"))
        db.commit()
        return row

    with TestClient(agent) as client:
        assert client.call("save") == KNIGHT


def test_a_providers_enum_is_still_one_in_protobuf():
    def complete() -> ChatCompletion: ...

    text = proto(Catalog(Agent("a", skills=[complete])).every_version[0], Addresses())
    assert "enum ChoiceFinishReason" in text


@pytest.mark.parametrize("declared", [Knight, KnightPublic, Any])
async def test_a_row_of_an_async_session_is_sent_once_it_is_refreshed(declared):
    engine = create_async_engine("sqlite+aiosqlite://")
    try:
        async with engine.begin() as connection:
            await connection.run_sync(Tables.metadata.create_all)
        async with AsyncSession(engine) as db:
            db.add(row := Knight(name="a"))
            await db.commit()
            with pytest.raises(ValueError, match=r"at /name .*Knight\. .*`await session.refresh\(row\)`"):
                ValueEncoder(declared).write(row)
            await db.refresh(row)
            assert json.loads(ValueEncoder(declared).write(row))["name"] == "a"
    finally:
        await engine.dispose()


@pytest.mark.parametrize("declared", [Knight, KnightPublic, Any])
def test_sending_a_row_flushes_nothing(declared):
    row = knight()
    orm.object_session(row).add(pending := Knight(name="b"))
    assert json.loads(ValueEncoder(declared).write(row))["name"] == "a"
    assert sa.inspect(pending).pending
