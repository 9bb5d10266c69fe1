"""Records and writes as schema.sql takes and gives them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import orjson

from agentserve.storage.contract import Append, Record, Write

# An entry of an index ends at 2,704 bytes. Ids that agree for this long sort by their digests.
LONGEST_KEY = 1024


def key_of(kind: str, id: str) -> bytes:
    key = _bytes(f"{kind} {id}")
    return key if len(key) <= LONGEST_KEY else key[:LONGEST_KEY] + hashlib.sha256(key).digest()


def end_of(kind: str) -> bytes:
    """Sorts just above every key of the kind."""
    return f"{kind}!".encode()


def id_of(key: bytes, long_id: bytes | None) -> str:
    return (long_id or key.partition(b" ")[2]).decode(errors="surrogatepass")


def record_of(kind: str, row: Any) -> Record:
    key, long_id, revision, indexes, expires, body = row
    return Record(kind, id_of(key, long_id), revision, body, orjson.loads(indexes), expires)


def columns_of(requests: Sequence[dict[bytes, Write]]) -> list[Sequence[Any]]:
    """The arrays that the function `write` takes. A request has its writes by their keys."""
    records: list[tuple[Any, ...]] = []
    logs: list[tuple[Any, ...]] = []
    entries: list[tuple[Any, ...]] = []
    for number, request in enumerate(requests, 1):
        for key, write in request.items():
            record, expected = write.record, write.expected or 0
            if write.delete:
                records.append((number, key, None, expected, None, "{}", None, b"", 0, None))
                continue
            long_id = _bytes(record.id) if len(key) > LONGEST_KEY else None
            stored = (record.revision, record.indexes_json(), record.expires, record.body)
            records.append((number, key, long_id, expected, *stored, write.trim, write.cut_after))
            logs += [
                (number, key, item.seq, item.kind, item.at, item.data)
                for item in write.append
                if item.seq > write.trim
            ]
            entries += [(number, key, *entry) for entry in write.entries.items()]
    records.sort(key=lambda row: row[1])
    return [*_transposed(records, 10), *_transposed(logs, 6), *_transposed(entries, 4)]


def append_columns_of(kind: str, appends: Sequence[Append]) -> list[Sequence[Any]]:
    """The arrays that the function `append` takes."""
    records = [
        (key_of(kind, one.id), one.expected, one.revision, one.body, one.indexes_json()) for one in appends
    ]
    logs = [
        (place, item.seq, item.kind, item.at, item.data)
        for place, one in enumerate(appends, 1)
        for item in one.items
    ]
    return [*_transposed(records, 5), *_transposed(logs, 5)]


def _transposed(rows: list[tuple[Any, ...]], width: int) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
