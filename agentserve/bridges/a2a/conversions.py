"""Between A2A 1.0's JSON, which the bridge speaks, and the SDK's types."""

from __future__ import annotations

from typing import Any, TypeVar

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.types import a2a_pb2
from google.protobuf import json_format
from google.protobuf.message import Message

from agentserve.client.foreign.a2a_parts import Json, whole
from agentserve.core.problems import Problem

M = TypeVar("M", bound=Message)


def to_dict(request: Message) -> Json:
    try:
        return json_format.MessageToDict(request)
    except (json_format.Error, ValueError) as error:  # NaN, or a time that does not exist
        raise Problem.of("invalid-input", f"The request is not valid: {str(error)[:200]}") from None


def to_proto(document: Json, kind: type[M]) -> M:
    try:
        return json_format.ParseDict(document, kind())
    except json_format.ParseError as error:
        if "too deep" not in str(error):
            raise
        detail = "The result is nested too deeply for protobuf. Read it over A2A 1.0's JSON-RPC or REST."
        raise Problem.of("not-acceptable", detail) from None


def legacy_task(task: Json) -> Any:
    return legacy_json(to_compat_task(to_proto(task, a2a_pb2.Task)))


def legacy_json(result: Any) -> Any:
    if isinstance(result, list):
        return [legacy_json(item) for item in result]
    return result and whole(result.model_dump(mode="json", by_alias=True, exclude_none=True))
