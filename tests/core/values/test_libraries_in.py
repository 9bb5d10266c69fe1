"""The types of a typical project's libraries, as a skill's declared parameter and declared result."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Generic, TypeVar

import anthropic
import attrs
import numpy as np
import openai
import pandas as pd
import PIL.Image
import pytest
from anthropic.types import MessageParam, TextBlock
from langchain_core.documents import Document
from langchain_core.messages import AnyMessage, BaseMessage, ToolMessage
from numpy.typing import NDArray
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel, ConfigDict, field_validator, model_validator
from sqlalchemy import Column, Date, Integer, Table, orm
from sqlmodel import Field, Relationship, Session, SQLModel, create_engine, select

from agentserve import Agent, Depends, Image, Problem, skill
from agentserve.core.problems import DefinitionError
from agentserve.testing import TestClient
from tests.support import mcp_clients

T = TypeVar("T")
DAY, TEXT = date(2020, 1, 2), "2020-01-02"


class Tables(SQLModel, registry=orm.registry()):
    """Keeps these tables apart from those of other tests."""


class Team(Tables, table=True):
    id: int | None = Field(default=None, primary_key=True)
    name: str
    city: str = ""
    heroes: list["Hero"] = Relationship(back_populates="team")


class Hero(Tables, table=True):
    id: int = Field(default=None, primary_key=True)
    name: str
    age: int = 0
    born: date | None = None
    team_id: int | None = Field(default=None, foreign_key="team.id")
    team: Team | None = Relationship(back_populates="heroes")

    @field_validator("name")
    @classmethod
    def _exclaim(cls, name):
        return name + "!"

    @model_validator(mode="after")
    def _grown(self):
        if self.born:
            self.age = 2030 - self.born.year
        return self


class Post(Tables, table=True):
    slug: str = Field(primary_key=True)
    on: date
    data: bytes = b""

    def __init__(self, title="", **data):
        super().__init__(slug=title.lower(), **data)


class Squad(SQLModel):
    members: list[Hero | Team]


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class Memo(orm.MappedAsDataclass, Base):
    __tablename__ = "memos"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@Base.registry.mapped
@dataclass
class Note:
    __table__ = Table("notes", Base.metadata, Column("id", Integer, primary_key=True), Column("on", Date))
    id: int
    on: date = DAY


@attrs.define
class Point:
    x: int = attrs.field(validator=attrs.validators.gt(0))
    on: date = DAY


@attrs.frozen(slots=False, kw_only=True)
class Route:
    points: tuple[Point, ...] = attrs.field(converter=tuple)
    tags: list[str] = attrs.field(default="a", converter=lambda text: text.split(","))
    _key: bytes = b""
    count: int = attrs.Factory(lambda self: len(self.points), takes_self=True)
    kind: str = attrs.field(init=False, default="route")


@attrs.define
class Chain(Generic[T]):
    item: T
    rest: "Chain[T] | None" = None


@dataclass
class Sample:
    vector: NDArray[np.float32]
    count: np.int64 | str


class Embedding(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    vector: NDArray[np.float32] | None = None


class Refused:
    """The words of a refusal. That of a call lists exactly the `pointers`."""

    def __init__(self, *words, pointers=None):
        self.words, self.pointers = words, pointers

    def check(self, error):
        assert all(word in str(error) for word in self.words), error
        if self.pointers is not None:
            assert sorted({fault["pointer"] for fault in error.errors}) == self.pointers


def at(*pointers, says=""):
    return Refused(says, pointers=list(pointers))


def exact(value):
    """A form that is equal only for values of the same types throughout."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist()
    if isinstance(value, pd.DataFrame):
        return {name: exact(column) for name, column in value.items()}
    if isinstance(value, pd.Series):
        return str(value.dtype), list(value.index), repr(value.tolist())
    if isinstance(value, BaseModel):
        hidden = {"id"} if isinstance(value, BaseMessage) else ()  # it is made up
        return type(value), {
            name: exact(item) for name, item in value if name[0] != "_" and name not in hidden
        }
    if isinstance(value, Sample):
        return exact(vars(value))
    if type(value) is dict:
        return {key: exact(item) for key, item in value.items()}
    return [exact(item) for item in value] if type(value) is list else (type(value), repr(value))


CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]},
    {
        "role": "assistant",
        "reasoning_content": "hm",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
TURNS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": [1]}}]},
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a", "new": 1}]},
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": "AA", "new": 1},
            },
        ],
    },
]
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3, "cost": 4}
TOOL = {"type": "tool", "content": "x", "tool_call_id": "1"}
MESSAGE = {"additional_kwargs": {}, "response_metadata": {}, "name": None, "id": "m"}
MOMENT = "2020-01-02T03:04:05.000000006+01:00"
BIG = 2**53 + 1
Matrix = np.ndarray[tuple[int, int], np.dtype[np.uint8]]
NO_IMAGE = Refused("'run'", "PIL.Image.Image has no JSON form", "Declare agentserve.Image")
NO_ROW = Refused("'run'", "test_libraries_in.User has no JSON form", "from_attributes=True")

# The declared type, what a caller sends, and what the skill gets.
PARAMETERS = [
    (Hero, {"name": "a", "born": TEXT}, Hero(name="a!", age=10, born=DAY)),
    (Hero, {"age": "old"}, at("/given/age", "/given/name")),
    (Hero, {"name": "a", "team": {"name": "t"}}, at("/given/team", says="foreign key")),
    (Hero, "a", at("/given")),
    (list[Hero] | None, [{"name": "a"}, {"name": 1}], at("/given/1/name")),
    (Squad, {"members": [{"name": "a", "city": "b"}]}, Squad(members=[Team(name="a", city="b")])),
    (Post, {"title": "A", "on": TEXT, "data": "/w=="}, Post("a", on=DAY, data=b"\xff")),
    (Post, {"on": "soon"}, at("/given/on")),
    (User, {}, NO_ROW),
    (Memo, {}, Refused("Memo has no JSON form", "from_attributes=True")),
    (Note, {"id": "1"}, Note(1)),
    (Point, {"x": "1"}, Point(1)),
    (Point, {"x": 0}, at("/given/x", says="'x' must be > 0")),
    (Point, {"on": "soon", "y": 1}, at("/given/on", "/given/x", "/given/y")),
    (
        Route,
        {"points": [{"x": 1}], "tags": "b,c", "key": "/w=="},
        Route(points=[Point(1)], tags="b,c", key=b"\xff"),
    ),
    (Route, {"points": [], "tags": 1}, at("/given", says="split")),
    (Chain[date], {"item": TEXT, "rest": {"item": TEXT}}, Chain(DAY, Chain(DAY))),
    (np.int64, BIG, np.int64(BIG)),
    (np.int64, 2**63, at("/given")),
    (np.int64, 1.5, at("/given")),
    (np.int64, True, at("/given")),
    (np.float64, 0.1, np.float64(0.1)),
    (np.float32, 1e39, at("/given", says="range of float32")),
    (np.bool_, True, np.True_),
    (dict[np.uint8, np.str_], {"1": "a"}, {np.uint8(1): np.str_("a")}),
    (np.complex64, 1, Refused("numpy.complex64 has no JSON form", "a Python type")),
    (np.ndarray, [[1, BIG]], np.array([[1, BIG]])),
    (np.ndarray, [1, 0.5], np.array([1, 0.5])),
    (np.ndarray, [], np.array([])),
    (np.ndarray, ["a", "bc"], np.array(["a", "bc"])),
    (np.ndarray, ["a" * 5000, *[""] * 5000], at("/given", says="pads")),
    (np.ndarray, [0.5, BIG], at("/given/1", says="exactly")),
    (np.ndarray, [1, "a"], at("/given/1")),
    (np.ndarray, [1, None], at("/given/1")),
    (np.ndarray, [2**64], at("/given/0", says="range of int64")),
    (np.ndarray, [[1], [1, 2]], at("/given", says="one length")),
    (NDArray[np.float32], [0.1, 0, 2], np.array([0.1, 0, 2], "float32")),
    (NDArray[np.float32], [[1], [1e39]], at("/given/1/0", says="range of float32")),
    (NDArray[np.float32], [1e-60], at("/given/0", says="range of float32")),
    (NDArray[np.float32], [2**24 + 1], at("/given/0", says="exactly")),
    (NDArray[np.floating], [10**400], at("/given/0", says="range of float64")),
    (NDArray[np.bool_], [True, 2], at("/given/1")),
    (Matrix, [[255, 1.0]], np.array([[255, 1]], "uint8")),
    (Matrix, [[256]], at("/given/0/0", says="range of uint8")),
    (Matrix, [[0, 1.5]], at("/given/0/1")),
    (Matrix, [1], at("/given", says="2 dimensions")),
    (Sample, {"vector": [1], "count": "1"}, Sample(np.ones(1, "float32"), "1")),
    (list[Embedding], [{"vector": [1]}], [Embedding(vector=np.ones(1, "float32"))]),
    (pd.DataFrame, [{"a": 1}, {"a": 2, "b": 0.5}], pd.DataFrame({"a": [1, 2], "b": [None, 0.5]})),
    (pd.DataFrame, [{str(n): 1} for n in range(500)], at("/given", says="too few keys in common")),
    (pd.Series, [BIG, None], pd.Series([BIG, None], dtype=object)),
    (pd.Series, {"a": 1}, pd.Series({"a": 1})),
    (pd.Timestamp, MOMENT, pd.Timestamp(MOMENT)),
    (pd.Timestamp, "now", at("/given")),
    (PIL.Image.Image, {}, NO_IMAGE),
    (Session, {}, Refused("Session has no JSON form", "Fill the parameter with Depends")),
    (openai.AsyncOpenAI, {}, Refused("AsyncOpenAI has no JSON form", "Fill the parameter with Depends")),
    (anthropic.Anthropic, {}, Refused("Anthropic has no JSON form", "Fill the parameter with Depends")),
    (CompletionUsage, USAGE, CompletionUsage(**USAGE)),
    (list[ChatCompletionMessageParam], CHAT, CHAT),
    (list[ChatCompletionMessageParam], [{"role": "tool", "content": "b"}], at("/given/0/tool_call_id")),
    (TextBlock, {"type": "text", "text": "a"}, TextBlock(type="text", text="a")),
    (list[MessageParam], TURNS, TURNS),
    (list[AnyMessage], [TOOL], [ToolMessage("x", tool_call_id="1")]),
    (list[AnyMessage], [{"type": "tool", "content": "x"}], at("/given/0/tool_call_id")),
    (list[AnyMessage], [{"content": "x"}], at("/given/0", says="which type it is")),
    (list[AnyMessage], [{"type": "ai", "content": "", "tool_calls": [5]}], at("/given/0/tool_calls/0")),
    (BaseMessage, TOOL, BaseMessage(**TOOL)),
    (Document, {"page_content": "a", "metadata": {"n": 1}}, Document("a", metadata={"n": 1})),
    (Document, {}, at("/given/page_content")),
]
# The declared type, what the skill returns, and what a caller gets. Words of a 500 are in the log.
RESULTS = [
    (Hero, Hero(id=1, name="a"), {"id": 1, "name": "a", "age": 0, "born": None, "team_id": None}),
    (User, User(), NO_ROW),
    (Note, Note(1), {"id": 1, "on": TEXT}),
    (Point | Chain[int] | None, Chain(1, Chain(2)), {"item": 1, "rest": {"item": 2, "rest": None}}),
    (Point, Point(1, None), Refused("on")),
    (
        Route,
        Route(points=[Point(1)], key=b"\xff"),
        {"points": [{"x": 1, "on": TEXT}], "tags": ["a"], "key": "/w==", "count": 1, "kind": "route"},
    ),
    (np.int64, np.int64(BIG), BIG),
    (np.int64, 3, 3),
    (np.float64, np.float64(0.1), 0.1),
    (np.float64, np.float64("nan"), Refused("NaN")),
    (np.bool_, np.True_, True),
    (np.ndarray, np.array([[1, BIG]]), [[1, BIG]]),
    (np.ndarray, np.array([math.inf]), Refused("infinity")),
    (NDArray[np.float32], np.array([0.5], "float32"), [0.5]),
    (list[Matrix], [np.array([[0.5]])], Refused("at /0", "float64, not uint8", "astype")),
    (Sample, Sample(np.ones(1, "float32"), np.int64(1)), {"vector": [1.0], "count": 1}),
    (Embedding, Embedding(vector=np.ones(1, "float32")), {"vector": [1.0]}),
    (
        pd.DataFrame,
        pd.DataFrame({"a": [BIG, 2], "b": [None, 0.5]}),
        [{"a": BIG, "b": None}, {"a": 2, "b": 0.5}],
    ),
    (
        pd.DataFrame,
        pd.DataFrame({"a": pd.to_datetime([TEXT])}, ["x"]),
        [{"index": "x", "a": f"{TEXT}T00:00:00"}],
    ),
    (pd.DataFrame, pd.DataFrame([[1, 2]], columns=["a", "a"]), Refused("a name twice")),
    (pd.Series, pd.Series([1, None], dtype="Int64"), {"0": 1, "1": None}),
    (pd.Series, pd.Series([0, 0, 1]).value_counts(), {"0": 2, "1": 1}),
    (pd.Series, pd.Series([1, 1, 0]).value_counts(), {"1": 2, "0": 1}),
    (pd.Series, pd.Series([1], pd.to_datetime([TEXT])), {f"{TEXT}T00:00:00": 1}),
    (pd.Series, pd.Series([1], pd.period_range(TEXT, periods=1, freq="M")), {"2020-01": 1}),
    (pd.Series, pd.Series({("x", 1): 2}), {"x,1": 2}),
    (pd.DataFrame, pd.DataFrame({"a": [1, 2, 3, 4]}).query("a < 2"), [{"a": 1}]),
    (pd.DataFrame, pd.DataFrame({"a": [1, 2, 3, 4]}).query("a > 3"), [{"index": 3, "a": 4}]),
    (pd.DataFrame, pd.DataFrame({"a": [1]}).rename_axis("id"), [{"id": 0, "a": 1}]),
    (pd.DataFrame, pd.DataFrame({"k": [0], "v": [2]}).groupby("k").agg(["sum"]), [{"k": 0, "v,sum": 2}]),
    (pd.DataFrame, pd.DataFrame({pd.Timestamp(TEXT): [1]}), [{f"{TEXT}T00:00:00": 1}]),
    (NDArray[np.uint8], np.array([0, 255]), [0, 255]),
    (NDArray[np.uint8], np.array([300]), Refused("out of the range of uint8", "Declare int64")),
    (NDArray[np.uint64], np.array([-1]), Refused("out of the range of uint64")),
    (NDArray[np.int64], np.ma.array([1, 2], mask=[0, 1]), Refused("masked", "filled")),
    (float, BIG, float(BIG)),
    (float, np.int64(BIG), float(BIG)),
    (pd.Series, pd.Series(["a", "a"]).value_counts(), {"a": 2}),
    (pd.Series, pd.Series([1, 2], [1, "1"]), Refused("a label twice")),
    (pd.Timestamp, pd.Timestamp(MOMENT), MOMENT),
    (PIL.Image.Image, None, NO_IMAGE),
    (
        CompletionUsage,
        CompletionUsage(**USAGE),
        USAGE | {"completion_tokens_details": None, "prompt_tokens_details": None},
    ),
    (list[ChatCompletionMessageParam], CHAT, CHAT),
    (TextBlock, TextBlock(type="text", text="a"), {"type": "text", "text": "a", "citations": None}),
    (list[MessageParam], TURNS, TURNS),
    (
        list[AnyMessage],
        [ToolMessage("x", tool_call_id="1", id="m")],
        [TOOL | MESSAGE | {"artifact": None, "status": "success"}],
    ),
    (BaseMessage, BaseMessage(**TOOL, id="m"), TOOL | MESSAGE),
    (Document, Document("a"), {"id": None, "metadata": {}, "page_content": "a", "type": "Document"}),
]


@pytest.mark.parametrize(
    ("place", "declared", "given", "expected"),
    [
        pytest.param(place, *row, id=f"{place}-{getattr(row[0], '__name__', 'union')}-{number}")
        for place, rows in {"parameter": PARAMETERS, "result": RESULTS, "chunk": RESULTS}.items()
        for number, row in enumerate(rows)
    ],
)
async def test_a_declared_type_is_served_exactly_or_refused(place, declared, given, expected, caplog):
    got = []

    def take(given: declared) -> None:
        got.append(given)

    def give() -> declared:
        return given

    def stream() -> Iterator[declared]:
        yield given

    async def call():
        async with TestClient(
            skill(id="run")({"parameter": take, "result": give}.get(place, stream))
        ) as client:
            if place == "chunk":
                got.extend([chunk async for chunk in client.stream("run")])
            else:
                got.append(await client.call("run", {"given": given} if place == "parameter" else {}))

    if not isinstance(expected, Refused):
        await call()
        assert exact(got[0]) == exact(expected)
        return
    with pytest.raises((Problem, DefinitionError)) as raised:
        await call()
    expected.check(caplog.text if getattr(raised.value, "status", 0) == 500 else raised.value)


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/db")
    Tables.metadata.create_all(engine)
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.mark.parametrize("task", [False, True])
async def test_a_row_that_was_sent_can_be_committed(engine, task):
    @skill(task=task)
    def save(hero: Hero, post: Post, note: Note) -> list[str]:
        sent = sorted(hero.model_dump(exclude_unset=True))
        with Session(engine) as db:
            hero.team = Team(name="t")
            db.add_all([hero, post, note])
            db.commit()
        return sent

    async with TestClient(save) as client:
        sent = {"hero": {"name": "a", "born": TEXT}, "post": {"title": "P", "on": TEXT}, "note": {"id": 1}}
        assert await client.call("save", sent) == ["age", "born", "name"]
    with Session(engine) as db:
        assert db.exec(select(Hero.name, Hero.born, Hero.team_id)).all() == [("a!", DAY, 1)]
        assert db.exec(select(Post.slug, Post.on)).all() == [("p", DAY)]
        assert db.exec(select(Note.id, Note.on)).all() == [(1, DAY)]


async def test_the_remedies_work(engine):
    class UserModel(BaseModel):
        model_config = ConfigDict(from_attributes=True)
        id: int

    def session() -> Iterator[Session]:
        with Session(engine) as db:
            yield db

    def save(user: UserModel, db: Annotated[Session, Depends(session)]) -> UserModel:
        db.add(row := User(**user.model_dump()))
        db.commit()
        return row

    def turn(image: Image) -> Image:
        return png(PIL.Image.open(io.BytesIO(image.data)).rotate(90, expand=True))

    def png(picture: Any) -> Image:
        picture.save(saved := io.BytesIO(), "png")
        return Image(data=saved.getvalue(), media_type="image/png")

    async with TestClient(Agent("app", skills=[save, turn])) as client:
        assert await client.call("save", {"user": {"id": 7}}) == {"id": 7}
        turned = await client.call("turn", {"image": png(PIL.Image.new("L", (2, 1)))}, returns=Image)
    assert PIL.Image.open(io.BytesIO(turned.data)).size == (1, 2)


async def test_every_document_and_bridge_takes_these_types(web, compile_proto):
    def chat(messages: list[ChatCompletionMessageParam]) -> list[ChatCompletionMessageParam]:
        return messages

    def turns(messages: list[MessageParam]) -> list[MessageParam]:
        return messages

    def chain(messages: list[AnyMessage], base: BaseMessage, document: Document) -> list[AnyMessage]: ...

    def rows(hero: Hero, route: Route, chain: Chain[int], frame: pd.DataFrame, on: pd.Timestamp) -> Route: ...

    def arrays(sample: Sample, matrix: Matrix, anything: np.ndarray, series: pd.Series) -> Embedding: ...

    agent = Agent("app", skills=[chat, turns, chain, rows, arrays])
    http = await web(agent, mcp=True, a2a=True)
    assert len((await http.get("/app/agent.json")).json()["skills"]) == 5
    assert (await http.get("/app/openapi.json")).json()["paths"].keys() >= {"/app/chat", "/app/arrays"}
    assert len(compile_proto((await http.get("/app/agent.proto")).text).service[0].method) == 5
    assert len((await mcp_clients.send(http, "tools/list"))["tools"]) == 5
    for name, messages in {"chat": CHAT, "turns": TURNS}.items():
        assert (await http.post(f"/app/{name}", json={"messages": messages})).json() == messages
        result = await mcp_clients.send(
            http, "tools/call", {"name": name, "arguments": {"messages": messages}}
        )
        assert result["structuredContent"] == {"result": messages}
