"""A problem as a gRPC status, and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from google.rpc import code_pb2, status_pb2

from agentserve.core.problems import STATUSES, Problem, status_row
from agentserve.transports.grpc import codec

DETAILS_KEY = "grpc-status-details-bin"

_TYPE_URL = "type.googleapis.com/agentserve.v1.Problem"
# Clients refuse trailers beyond 8 KiB. The message may triple in size, and the details grow by a third.
_MOST_MESSAGE = 400
_MOST_PROBLEM = 3500
_MOST_TEXT = {"type": 256, "title": 256, "code": 128, "instance": 256, "detail": 1024}


class Status(NamedTuple):
    code: str  # the name of a gRPC status code
    message: str
    details: bytes  # for the trailer DETAILS_KEY


def status_of(document: dict[str, Any]) -> Status:
    """A problem that is too large for a trailer is abridged, and has the member `truncated`."""
    code, message = status_row(document["status"]).grpc, _cut(document["detail"], _MOST_MESSAGE)
    problem = codec.encode_problem(document)
    if len(problem) > _MOST_PROBLEM:
        problem = codec.encode_problem(_abridged(document))
    status = status_pb2.Status(code=code_pb2.Code.Value(code), message=message)
    status.details.add(type_url=_TYPE_URL, value=problem)
    return Status(code, message, status.SerializeToString())


def problem_of(code: str, message: str | None, trailers: Iterable[tuple[str, Any]] | None = None) -> Problem:
    """The problem in a failed call's trailers, or else the nearest one to the name of its status code."""
    for key, value in trailers or ():
        if key == DETAILS_KEY:
            try:
                for detail in status_pb2.Status.FromString(value).details:
                    if detail.type_url == _TYPE_URL:
                        return codec.decode_problem(detail.value)
            except (DecodeError, Problem):
                break
    status = next((status for status, row in STATUSES.items() if row.grpc == code), 502)
    # These two would otherwise be taken for the HTTP-only faults that share their codes.
    status = {"UNIMPLEMENTED": 502, "FAILED_PRECONDITION": 409}.get(code, status)
    return Problem(status, message or "")


def _abridged(document: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {
        name: _cut(document[name], most) for name, most in _MOST_TEXT.items() if name in document
    }
    kept |= {"status": document["status"], "truncated": True}
    further = {name: value for name, value in document.items() if name not in kept}
    # Lists go last, because they can be shortened to fit whatever room is left.
    for name, value in sorted(further.items(), key=lambda member: isinstance(member[1], list))[:64]:
        while not (fits := len(codec.encode_problem(kept | {name: value})) <= _MOST_PROBLEM):
            if not isinstance(value, list) or len(value) <= 1:
                break
            value = value[: min(len(value) // 2, 64)]
        if fits:
            kept[name] = value
    return kept


def _cut(text: str, most: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= most else encoded[: most - 3].decode(errors="ignore") + "..."
