"""Takes each library's value as a step's result, argument or exception, and tells what it then sees."""

import asyncio
import io
import warnings
from pathlib import Path
from typing import Any

import anthropic
import attrs
import numpy as np
import openai
import pandas as pd
import sqlalchemy
from langchain_core.messages import AIMessageChunk, HumanMessage
from PIL import Image
from pydantic import BaseModel

from agentserve import Agent, Context
from tests.support import library_values as values
from tests.support.replay_app import effect, gate

agent = Agent("libraries")


def traits(value):
    """The value's type and all that it holds, as plain data that is the same in any process."""
    return [f"{type(value).__module__}.{type(value).__qualname__}", _content(value)]


def _content(value):
    if isinstance(value, pd.DataFrame):
        columns = [column for _, column in value.items()]
        return traits(
            [value.index, value.columns, columns, value.attrs, value.flags, vars(value).get("source")]
        )
    if isinstance(value, pd.Series):
        return traits([value.index, value.name, value.array, value.attrs])
    if isinstance(value, pd.MultiIndex):
        return traits([list(value.levels), list(value.codes), list(value.names)])
    if isinstance(value, pd.Index):
        return traits([value.array, value.name, getattr(value, "freq", None), repr(value)])
    if isinstance(value, pd.api.extensions.ExtensionArray | np.ndarray):
        return traits([repr(value.dtype), value.shape, list(value)])
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        return [value.isoformat(), value.unit, repr(getattr(value, "tz", None))]
    if isinstance(value, pd.offsets.BaseOffset):
        return [repr(value), str(pd.Timestamp("2026-01-01") + value)]
    if isinstance(value, values.Base | values.Table):
        state = sqlalchemy.inspect(value)
        return traits([{name: getattr(value, name) for name in state.mapper.columns.keys()}, state.identity])  # noqa: SIM118
    if isinstance(value, sqlalchemy.Row):
        return traits([value._fields, tuple(value), getattr(value, value._fields[-1])])
    if isinstance(value, BaseModel):
        return traits([vars(value), value.model_extra, sorted(value.model_fields_set)])
    if attrs.has(type(value)):
        held = {field.name: getattr(value, field.name, "unset") for field in attrs.fields(type(value))}
        return traits([held, getattr(value, "size", None)])
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "TIFF")
        return [value.mode, value.getpalette("RGBA"), repr(value.info), file.getvalue().hex()]
    if isinstance(value, dict | sqlalchemy.RowMapping):
        return sorted([ascii(key), traits(item)] for key, item in value.items())
    return [*map(traits, value)] if isinstance(value, list | tuple) else ascii(value)


def error_traits(error):
    seen = [type(error).__qualname__, str(error), type(error.__cause__).__qualname__]
    seen += [
        getattr(error, name, None) for name in ("status_code", "code", "body", "request_id", "statement")
    ]
    if isinstance(error, openai.APIStatusError | anthropic.APIStatusError):
        response = error.response
        seen += [traits(response), response.headers["retry-after"], response.json(), response.request.method]
    return seen


def saved(row):
    """The names in the row's table, once it has been changed and saved."""
    session = values.database()
    if first := sqlalchemy.orm.object_session(row):
        first.close()
    row.name = "Changed"
    session.add(row)
    session.commit()
    return session.scalars(sqlalchemy.select(type(row).name)).all()


def sent_back(client, method, message):
    method(client(sent=(sent := []))).create(model="m", max_tokens=9, messages=[message])
    return sent[0].decode()


def to_openai(completion):
    return sent_back(values.gpt, lambda sdk: sdk.chat.completions, completion.choices[0].message)


def to_anthropic(message):
    return sent_back(
        values.claude, lambda sdk: sdk.messages, {"role": "assistant", "content": message.content}
    )


# What a skill goes on to do with a value.
USES = {
    "frame": lambda frame: frame.assign(int=frame["int"] + 1).drop(columns="text").to_csv(),
    "time series": lambda series: series.shift(1, freq=series.index.freq).to_csv(),
    **dict.fromkeys(["declarative row", "unsaved row", "dataclass row", "SQLModel row"], saved),
    "Row": lambda rows: [str(rows[0]._asdict()), rows[0].name],
    "frozen": lambda value: value in {values.Frozen("a")},
    "completion": lambda reply: [to_openai(reply), reply._request_id, reply.model_dump(warnings=False)],
    "parsed completion": lambda reply: [to_openai(reply), reply.model_dump(warnings=False)],
    "parsed response": lambda reply: reply.output_parsed.name,
    "message": lambda reply: [to_anthropic(reply), reply._request_id, reply.model_dump(warnings=False)],
    "parsed message": lambda reply: reply.parsed_output.name,
    "message chunk": lambda chunk: (chunk + AIMessageChunk("b")).content,
}


async def once(ctx, name, function, *args):
    """A step that leaves a mark each time that it runs."""

    def run(*args):
        effect("steps", name)
        return function(*args)

    return await ctx.step(name, run, *args)


async def tell(name, seen):
    """Once in each of the two processes."""
    effect(f"seen {name}", seen)
    await gate(name)


@agent.skill(task=True, resume=True)
async def result(name: str, ctx: Context) -> None:
    value = await once(ctx, f"make {name}", values.WHOLE[name])
    await once(ctx, f"pass {name}", lambda value: None, value)
    with warnings.catch_warnings(action="ignore"):  # of the fields that an SDK did not validate
        seen = [traits(value), USES[name](value) if name in USES else None]
    await tell(f"result {name}", seen)


@agent.skill(task=True, resume=True)
async def failure(name: str, ctx: Context) -> None:
    try:
        await once(ctx, f"raise {name}", values.FAILING[name])
    except Exception as error:
        await tell(f"failure {name}", error_traits(error))


# Arguments that a skill makes anew on each run, and that differ only in the number.
ARGUMENTS = {
    "array": lambda n: np.array([n]),
    "frame": lambda n: values.frame().assign(nullable=pd.array([2**62 + n, None, 3])),
    "series of times": lambda n: pd.Series([pd.Timestamp(n, tz="Europe/Paris"), pd.NaT]),
    "record": lambda n: {"n": n, "at": pd.NaT, "count": pd.NA},
    "period": lambda n: pd.Period(ordinal=n, freq="D"),
    "row": lambda n: values.Author(name=str(n)),
    "Row": lambda n: values.selected(sqlalchemy.literal(n)).one(),
    "attrs": values.Slotted,
    "message": lambda n: [HumanMessage(str(n))],
    "image": lambda n: Image.new("L", (9, 9), n),
}


@agent.skill(task=True, resume=True)
async def argument(name: str, ctx: Context) -> list[int]:
    def step(n):
        def run(value):
            effect("steps", f"argument {name} {n}")
            return n

        return ctx.step("use", run, ARGUMENTS[name](n))

    numbers = [2, 1] if Path("open").exists() else [1, 2]  # so the order cannot tell them apart
    results = dict(zip(numbers, await asyncio.gather(*map(step, numbers)), strict=True))
    await gate(f"argument {name}")
    return [results[1], results[2]]


@agent.skill(task=True, resume=True)
async def returned(name: str, ctx: Context) -> Any:
    value = await ctx.step("make", values.WHOLE[name])
    await gate(f"returned {name}")
    return value


@agent.skill
def direct(name: str) -> Any:
    return values.WHOLE[name]()
