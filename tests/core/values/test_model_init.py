"""Models with an `__init__` of their own are validated like any other."""

import json
import math
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from agentserve import Problem
from agentserve.core.values.decoder import ValueDecoder


def read(annotation, **sent):
    return ValueDecoder(annotation).read(json.dumps(sent).encode(), "It")


def pointers(annotation, **sent):
    with pytest.raises(Problem) as raised:
        read(annotation, **sent)
    return [error["pointer"] for error in raised.value.errors]


class Plain(BaseModel):
    name: str = Field(alias="Name")
    born: date | None = None
    data: bytes = b""
    size: float = 0
    runs: int = 0

    @field_validator("name")
    @classmethod
    def _exclaim(cls, name):
        return name + "!"

    @model_validator(mode="after")
    def _count(self):
        self.runs += 1
        return self


class Calls(Plain):
    def __init__(self, **data):
        super().__init__(**data)


class Skips(Plain):
    def __init__(self, **data):
        self.__dict__.update(data)


class Constructs(Plain):
    def __init__(self, **data):
        self.__setstate__(self.model_construct(**data).__getstate__())


class Names(Plain):
    def __init__(self, Name, **data):
        super().__init__(Name=Name.strip(), **data)


@pytest.mark.parametrize("model", [Plain, Calls, Skips, Constructs, Names])
def test_it_is_converted_once_and_by_the_rules_of_the_wire(model):
    made = read(model, Name="a", born="2020-01-02", data="/w==")
    assert type(made) is model
    assert made.model_dump(include=set(Plain.model_fields)) == {
        "name": "a!",
        "born": date(2020, 1, 2),
        "data": b"\xff",
        "size": 0,
        "runs": 1,
    }
    assert made.model_fields_set == {"name", "born", "data", "runs"}
    assert pointers(model, born="soon", size=math.nan) == ["/Name", "/born", "/size"]
    assert pointers(model, Name=5) == ["/Name"]


def test_what_its_init_adds_and_does_is_kept():
    class Job(BaseModel):
        name: str
        root: Path
        data: bytes = b""
        steps: Sequence[int] = ()
        limit: float = 0
        _seen: list = PrivateAttr(default_factory=list)

        def __init__(self, title, endless=False, **data):
            super().__init__(name=title, root=Path("x"), steps=(1,), limit=math.inf if endless else 1, **data)
            self._seen.append("init")

        def model_post_init(self, _):
            self._seen.append("post")

        @model_validator(mode="after")
        def _note(self, info):
            self._seen.append("after")
            return self

    job = read(Job, title="a", data="/w==")
    assert (job.name, job.root, job.data, job._seen) == ("a", Path("x"), b"\xff", ["post", "after", "init"])
    assert read(Job, title="a", endless=True).limit == math.inf


def test_a_fault_in_its_own_code_is_not_blamed_on_the_caller():
    class Broken(BaseModel):
        def __init__(self, **data):
            raise KeyError("oops")

    with pytest.raises(KeyError):
        read(Broken)


def test_it_may_be_recursive_strict_and_open():
    class Node(BaseModel):
        model_config = ConfigDict(extra="allow", frozen=True)
        children: list["Node"] = []

        def __init__(self, **data):
            super().__init__(**data)

    assert read(Node, children=[{"x": 1}]) == Node(children=[Node(x=1)])
    assert pointers(Node, children=[{"children": 1}]) == ["/children/0/children"]
