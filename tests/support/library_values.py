"""What the libraries of a typical project hand to a step, made as those libraries make it."""

import io
import json
import threading
from datetime import date, timedelta, timezone
from decimal import Decimal
from typing import Generic, TypeVar

import anthropic
import attrs
import httpx2
import numpy as np
import openai
import pandas as pd
import sqlalchemy
import sqlmodel
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompts import ChatPromptTemplate
from PIL import Image
from pydantic import BaseModel
from sqlalchemy import orm

T = TypeVar("T")

# pandas


def frame():
    return pd.DataFrame(
        {
            "int": [1, 2, 3],
            "float": [0.1, np.nan, np.inf],
            "text": ["a", None, "\ud83d"],
            "string": pd.array(["a", None, "c"], "string"),
            "objects": [Decimal("1.50"), [1], date(2026, 1, 2)],
            "text as objects": pd.Series(["a", "b", "c"], dtype=object),
            "nullable": pd.array([2**62 + 1, None, 3], "Int64"),
            "nullable float": pd.array([0.5, None, 3], "Float32"),
            "boolean": pd.array([True, None, False]),
            "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
            "naive": pd.to_datetime(["2026-01-01", None, "1500-01-01"]).as_unit("s"),
            "zoned": pd.date_range("2026-10-25 00:30:00.000000001", periods=3, freq="h", tz="UTC").tz_convert(
                "Europe/Paris"
            ),
            "span": pd.to_timedelta([1, None, 3]),
            "month": pd.period_range("2026-01", periods=3, freq="M"),
            "bin": pd.cut([1, 5, 9], 2),
            "interval": pd.arrays.IntervalArray.from_breaks([0, 1, 2, 3], closed="left"),
            "sparse": pd.arrays.SparseArray([0, 0, 7]),
        }
    )


def sales():
    return pd.DataFrame({"shop": ["a", "b", "a"], "year": [1, 1, 2], "sum": [1.5, 2.5, 3.5]})


def annotated():
    table = pd.DataFrame([[1, 2.5, "a"]], columns=pd.Index(["x", "x", 3], name="label"))
    table.attrs["unit"] = {"x": "kg"}
    table.source = "scales"
    return table


PANDAS = {
    "frame": frame,
    "empty frame": pd.DataFrame,
    "frame with no rows": lambda: frame().iloc[:0],
    "frame with no columns": lambda: frame()[[]],
    "frame with repeated labels and attrs": annotated,
    "frame of one dtype": lambda: pd.DataFrame(np.arange(12.0).reshape(3, 4))[::-1],
    "frame that allows no duplicates": lambda: sales().set_flags(allows_duplicate_labels=False),
    "pivot": lambda: sales().groupby(["shop", "year"]).agg(["min", "max"]).unstack(),
    "description": lambda: sales().describe(include="all"),
    "series": lambda: sales().set_index("shop")["sum"],
    "row of a frame": lambda: frame().iloc[1],
    "counts": lambda: sales().value_counts(["shop", "year"]),
    "time series": lambda: pd.Series(
        range(3), pd.date_range("2026-01-31", periods=3, freq="ME", tz="Asia/Tokyo")
    ),
    "columns": lambda: [column for _, column in frame().items()],
    "arrays": lambda: [column.array for _, column in frame().items()],
    "indexes": lambda: [pd.Index(column) for _, column in frame().items()],
    "dtypes": lambda: frame().dtypes,
    "records": lambda: frame().to_dict("records"),
    "range index": lambda: pd.RangeIndex(9, 0, -2, name="n"),
    "index of tuples": lambda: pd.Index([(1, 2), (3, 4)], tupleize_cols=False),
    "index of spans": lambda: pd.timedelta_range("1 day", periods=2, freq="90min"),
    "index of working days": lambda: pd.bdate_range(
        "2026-01-01", periods=3, freq="C", holidays=["2026-01-02"]
    ),
    "multi-index": lambda: pd.MultiIndex.from_tuples([("a", 1), (None, 2), ("b", 1)], names=["x", None])[1:],
    "timestamps": lambda: [
        pd.Timestamp("2026-01-01"),
        pd.Timestamp("2026-10-25 01:30:00.000000001Z").tz_convert("Europe/Paris"),
        pd.Timestamp("2026-01-01 12:00", tz=timezone(timedelta(hours=-3))),
        pd.Timestamp(np.datetime64("12000-01-01", "s")),
    ],
    "other scalars": lambda: [
        *(pd.Timedelta(1), pd.Timedelta(days=2).as_unit("s"), pd.NA, pd.NaT),
        *(pd.Period("2026Q1", "Q-MAR"), pd.Interval(0, 1.5, "both"), pd.DateOffset(months=2)),
    ],
}

# SQLAlchemy and SQLModel


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "author"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str] = orm.mapped_column("full_name")
    born: orm.Mapped[date | None]
    story: orm.Mapped[str | None] = orm.mapped_column(deferred=True)
    books: orm.Mapped[list["Book"]] = orm.relationship()


class Book(orm.MappedAsDataclass, Base):
    __tablename__ = "book"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True, init=False)
    name: orm.Mapped[str]
    author: orm.Mapped[int | None] = orm.mapped_column(sqlalchemy.ForeignKey("author.id"), default=None)


class Table(sqlmodel.SQLModel, registry=Base.registry):
    pass


class Reader(Table, table=True):
    id: int | None = sqlmodel.Field(None, primary_key=True)
    name: str


def database():
    """A session on a new database that has one row in each table."""
    engine = sqlalchemy.create_engine(
        "sqlite://", poolclass=sqlalchemy.StaticPool, connect_args={"check_same_thread": False}
    )
    Base.metadata.create_all(engine)
    session = orm.Session(engine)
    session.add_all([Author(name="Ada", born=date(1815, 12, 10)), Book("Notes"), Reader(name="Grace")])
    session.commit()
    _SESSIONS.append(session)  # or its rows would be detached
    return session


def selected(*columns):
    return database().execute(sqlalchemy.select(*columns))


def committed():
    session = database()
    session.add(author := Author(name="Mary"))
    session.commit()
    return author


_SESSIONS = []

SQL = {
    "declarative row": lambda: database().get(Author, 1),
    "unsaved row": lambda: Author(name="Mary"),
    "row that a commit expired": committed,
    "dataclass row": lambda: database().get(Book, 1),
    "SQLModel row": lambda: database().get(Reader, 1),
    "Row": lambda: selected(Author.name, Author.born, sqlalchemy.func.count()).all(),
    "Row with a name twice": lambda: (
        database().execute(sqlalchemy.text("select 1 as a, 2 as a, 3 as b")).one()
    ),
    "Row of rows": lambda: selected(Author, Author.id).one(),
    "RowMapping": lambda: selected(Author.name, Author.born).mappings().all(),
}

# attrs


@attrs.define
class Slotted:
    count: int = attrs.field(converter=lambda count: count + 1)
    _secret: str = "hush"
    later: list = attrs.field(init=False)


@attrs.frozen(cache_hash=True)
class Frozen(Generic[T]):
    content: T


@attrs.define(slots=False)
class Open:
    items: list = attrs.Factory(list)

    def __attrs_post_init__(self):
        self.items.append("made")
        self.size = len(self.items)


def hashed():
    hash(value := Frozen[str]("a"))
    return value


ATTRS = {"slots": lambda: Slotted(1), "frozen": hashed, "no slots": lambda: Open([Frozen(b"a")])}

# The SDKs of OpenAI and Anthropic


class City(BaseModel):
    name: str


_CITY = '{"name": "Paris"}'
_CALL = {"id": "c1", "type": "function", "function": {"name": "City", "arguments": _CITY}}
_COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "created": "not a number",
    "choices": [
        {
            "index": 0,
            "finish_reason": "a new reason",
            "message": {"role": "assistant", "content": _CITY, "tool_calls": [_CALL], "reasoning": "so"},
        }
    ],
    "usage": {"prompt_tokens": 1, "cost": {"usd": 0.5}},
}
_TEXT = {"type": "output_text", "text": _CITY, "annotations": []}
_REPLIES = {
    "/v1/chat/completions": _COMPLETION,
    "/v1/responses": {
        "id": "1",
        "output": [{"type": "message", "id": "m", "role": "assistant", "content": [_TEXT]}],
    },
    "/v1/embeddings": {"data": [{"index": 0, "embedding": "AACAPwAAAEA="}], "model": "m"},
    "/v1/models": {
        "object": "list",
        "data": [{"id": "m", "created_at": "2026-01-01T00:00:00Z"}],
        "has_more": False,
    },
    "/v1/files": {"data": [{"id": "f"}], "has_more": True},
    "/v1/messages": {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "content": [
            {"type": "text", "text": _CITY},
            {"type": "tool_use", "id": "t", "name": "look", "input": {"for": [1]}},
            {"type": "a new block", "more": 1},
        ],
        "usage": {"input_tokens": 1, "output_tokens": 2},
    },
}
_DELTA = {"index": 0, "finish_reason": "stop", "delta": {"role": "assistant", "content": "Hi"}}
_CHUNK = f"data: {json.dumps({'id': '1', 'object': 'chat.completion.chunk', 'choices': [_DELTA]})}\n\n"
_HEADERS = {"x-request-id": "req_1", "request-id": "req_1", "retry-after": "7", "set-cookie": "hush"}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def sdk(kind, status=200, sent=None):
    """A client whose server is a function. The bodies of its requests are added to `sent`."""

    def reply(request):
        if sent is not None:
            sent.append(request.content)
        if status is None:
            raise httpx2.ConnectTimeout("too slow", request=request)
        if status != 200:
            error = {"message": "Slow down", "type": "requests", "code": "rate_limit_exceeded"}
            return httpx2.Response(status, headers=_HEADERS, json={"error": error})
        if b'"stream":true' in request.content:
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=_CHUNK)
        return httpx2.Response(200, headers=_HEADERS, json=_REPLIES.get(request.url.path, {}))

    web = httpx2.AsyncClient if kind.__name__.startswith("Async") else httpx2.Client
    address = "https://model.invalid" + "/v1" * ("OpenAI" in kind.__name__)
    return kind(
        api_key="hush",
        base_url=address,
        max_retries=0,
        http_client=web(transport=httpx2.MockTransport(reply)),
    )


def gpt(**options):
    return sdk(openai.OpenAI, **options)


def claude(**options):
    return sdk(anthropic.Anthropic, **options)


def streamed():
    with gpt().chat.completions.stream(**CHAT) as stream:
        return [*stream, stream.get_final_completion()]


SDKS = {
    "completion": lambda: gpt().chat.completions.create(**CHAT),
    "parsed completion": lambda: gpt().chat.completions.parse(
        **CHAT, response_format=City, tools=[openai.pydantic_function_tool(City)]
    ),
    "completion with nothing to parse": lambda: gpt().chat.completions.parse(**CHAT),
    "completion chunks": lambda: list(gpt().chat.completions.create(**CHAT, stream=True)),
    "stream events": streamed,
    "response": lambda: gpt().responses.create(model="m", input="Hi"),
    "parsed response": lambda: gpt().responses.parse(model="m", input="Hi", text_format=City),
    "embeddings": lambda: gpt().embeddings.create(model="m", input="Hi"),
    "items of a page": lambda: list(gpt().models.list()),
    "message": lambda: claude().messages.create(**CHAT, max_tokens=9),
    "parsed message": lambda: claude().messages.parse(**CHAT, max_tokens=9, output_format=City),
    "models": lambda: claude().models.list().data,
}

# langchain-core

LANGCHAIN = {
    "messages": lambda: [
        HumanMessage([{"type": "text", "text": "Hi"}], mood="glad"),
        AIMessage("", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "1"}]),
        ToolMessage("x", tool_call_id="1", artifact=np.arange(2)),
    ],
    "message chunk": lambda: AIMessageChunk(
        "a", tool_call_chunks=[{"name": "f", "args": '{"a"', "index": 0, "id": "1"}]
    ),
    "message text": lambda: AIMessage("Hi").text,
    "document": lambda: Document("text", id="1", metadata={"score": np.float32(0.5)}),
    "generations": lambda: LLMResult(generations=[[ChatGeneration(message=AIMessage("Hi"))]]),
    "prompt": lambda: ChatPromptTemplate([("user", "Hi {name}")]).invoke({"name": "Ada"}),
    "template": lambda: ChatPromptTemplate([("user", "Hi {name}")]),
}

# Pillow


def opened(mode, format, **options):
    Image.linear_gradient("L").resize((4, 3)).convert(mode).save(file := io.BytesIO(), format, **options)
    return Image.open(file)


def saved():
    (image := Image.new("RGB", (2, 2), "red")).save(io.BytesIO(), "PNG")
    return image


PILLOW = {
    "images": lambda: [Image.new(mode, (3, 2), 1) for mode in ("1", "L", "RGBA", "CMYK", "I;16", "F")],
    "image with a palette": lambda: opened("RGB", "PNG").convert("RGBA").quantize(3),
    "copy of a PNG": lambda: opened("P", "PNG", transparency=0, dpi=(72, 72)).copy(),
    "copy of a JPEG": lambda: opened("RGB", "JPEG", dpi=(72, 72)).copy(),
    "copy of a TIFF": lambda: opened("RGB", "TIFF", dpi=(72, 72)).copy(),
    "copy of a GIF": lambda: opened("P", "GIF").copy(),
    "saved image": saved,
}

NUMPY = {
    "array": lambda: np.arange(6.0).reshape(2, 3).T,
    "numbers": lambda: {"n": np.int64(3), "ok": np.True_},
}

WHOLE = NUMPY | PANDAS | SQL | ATTRS | SDKS | LANGCHAIN | PILLOW


class Subclass(pd.DataFrame):
    pass


# With the start of what the refusal says, and a part of its remedy.
REFUSED = {
    "cell": (lambda: pd.DataFrame({"a": [1, object()]}), "at result['a'][1], of type object", "plain data"),
    "subclass of a frame": (lambda: [Subclass()], "at result[0], of type Subclass", "plain data"),
    "groups": (lambda: sales().groupby("shop"), "of type DataFrameGroupBy", "plain DataFrame"),
    "dateutil zone": (lambda: pd.Timestamp(0, tz="dateutil/Europe/Paris"), "of type tzfile", "ZoneInfo"),
    "masked array": (lambda: np.ma.array([1], mask=[True]), "of type MaskedArray", "numpy.asarray()"),
    "query result": (lambda: selected(Author), "of type ChunkedIteratorResult", "all()"),
    "row with relatives": (
        lambda: Author(name="Mary", books=[Book("Frankenstein")]),
        "of type Author, is a row whose loaded relationship 'books'",
        "session.expire(row, ['books'])",
    ),
    "attrs with a lock": (lambda: Frozen(threading.Lock()), "at result.content, of type lock", "plain data"),
    "raw response": (lambda: gpt().models.with_raw_response.list(), "APIResponse", "parse()"),
    "stream": (lambda: gpt().chat.completions.create(**CHAT, stream=True), "of type Stream", "list()"),
    "opened image": (
        lambda: {"a": opened("L", "PNG")},
        "at result['a'], of type PngImageFile",
        "image.copy()",
    ),
}

# Each raises.
FAILING = {
    "rate limit": lambda: gpt(status=429).chat.completions.create(**CHAT),
    "bad request": lambda: gpt(status=400).responses.create(model="m", input="Hi"),
    "timeout": lambda: gpt(status=None).chat.completions.create(**CHAT),
    "overloaded": lambda: claude(status=529).messages.create(**CHAT, max_tokens=9),
    "unauthorised": lambda: claude(status=401).messages.create(**CHAT, max_tokens=9),
    "integrity": lambda: database().execute(sqlalchemy.insert(Author).values(id=1, name="Twin")),
    "no row": lambda: database().get_one(Author, 9),
    "no column": lambda: sales()["missing"],
    "bad date": lambda: pd.to_datetime("the day after"),
    "singular": lambda: np.linalg.inv(np.zeros((2, 2))),
    "no axis": lambda: np.zeros(1).sum(3),
    "frozen": lambda: setattr(Frozen(1), "content", 2),
    "unparsed": lambda: JsonOutputParser().parse("no JSON"),
    "no image": lambda: Image.open(__file__),
}
