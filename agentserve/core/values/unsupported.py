"""The refusal of a declared type that has no JSON form: where it is, and what to declare instead."""

from __future__ import annotations

import io
import typing
from typing import Any

from pydantic import PydanticInvalidForJsonSchema, PydanticSchemaGenerationError

_PROVIDED = "It is no value that a caller could send. Fill the parameter with Depends."
_IMAGE = (
    "Declare agentserve.Image. Read one with PIL.Image.open(io.BytesIO(image.data)), and make one "
    'from the saved bytes with agentserve.Image(data=..., media_type="image/png").'
)
_ROW = (
    "Declare a Pydantic model of its columns, with from_attributes=True. A skill can return a row for "
    "that model, and make a row of it with Row(**model.model_dump())."
)
_OTHER = (
    "Use a JSON type, a dataclass, a TypedDict or a Pydantic model in its place, "
    "or fill the parameter with Depends."
)
_BY_PACKAGE = {
    "PIL": _IMAGE,
    "numpy": "Use an ndarray or a scalar of one dtype that is bool, integer, float or str, or else a Python type.",
    "pandas": "Use a DataFrame, a Series or a Timestamp, or a Python type such as list or timedelta.",
}


class UnsupportedType(PydanticSchemaGenerationError, PydanticInvalidForJsonSchema):
    """It is both of Pydantic's errors because `PlainValidator` and unions recover from those."""

    def __init__(self, kind: Any, remedy: str | None = None) -> None:
        name = f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else str(kind)
        self.remedy = remedy or _remedy(typing.get_origin(kind) or kind)
        self.path: list[str] = []  # each step is `Class.field`, outermost first
        self._field: Any = None
        self.code, self.message = (
            "schema-for-unknown-type",
            f"{name.removeprefix('builtins.')} has no JSON form",
        )

    def passes(self, node: Any) -> None:
        """Called with each node of a core schema around the type, from the inside out, to learn the path."""
        if node["type"] in ("model-field", "typed-dict-field", "dataclass-field"):
            self._field = node
        elif node["type"] in ("model-fields", "typed-dict", "dataclass-args"):
            fields = node["fields"]
            named = fields.items() if isinstance(fields, dict) else [(one["name"], one) for one in fields]
            owner = (
                node.get("model_name")
                or node.get("dataclass_name")
                or getattr(node.get("cls"), "__name__", "")
            )
            self.path[:0] = [f"{owner}.{name}" for name, field in named if field is self._field]

    def __str__(self) -> str:
        return self.message + (f", at {' > '.join(self.path)}" if self.path else "")


def is_mapped(kind: Any) -> bool:
    """Whether SQLAlchemy maps the class to a table."""
    return isinstance(kind, type) and hasattr(kind, "_sa_class_manager")


def _remedy(kind: Any) -> str:
    if is_mapped(kind):
        return _ROW
    packages = [str(base.__module__).partition(".")[0] for base in getattr(kind, "__mro__", ())]
    if isinstance(kind, type) and issubclass(kind, io.IOBase | typing.IO):
        return "Declare agentserve.File or bytes, or fill the parameter with Depends."
    if known := next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), None):
        return known
    return _PROVIDED if hasattr(kind, "__enter__") or hasattr(kind, "__aenter__") else _OTHER
