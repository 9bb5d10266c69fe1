"""Pydantic's adapter for an annotation."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter


def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    adapter = TypeAdapter[Any](annotation)
    adapter.rebuild(raise_errors=True)  # an undefined name must fail now, not on the first call
    return adapter
