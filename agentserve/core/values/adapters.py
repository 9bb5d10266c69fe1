"""Pydantic's adapter for an annotation, extended to types that Pydantic alone refuses."""

from __future__ import annotations

import contextlib
import sys
import types
import typing
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, Generic, NotRequired, Required

import typing_extensions
from pydantic import BaseModel, TypeAdapter
from pydantic._internal._config import ConfigWrapper
from pydantic._internal._generate_schema import GenerateSchema
from pydantic._internal._generics import get_standard_typevars_map, replace_types
from pydantic._internal._type_refs import class_type_ref
from pydantic._internal._typing_extra import get_cls_type_hints
from pydantic_core import SchemaSerializer, SchemaValidator

from agentserve.core.values.array_types import array_type_schema
from agentserve.core.values.attrs_types import attrs_schema
from agentserve.core.values.nodes import Node, nodes_in, rewrite
from agentserve.core.values.unsupported import UnsupportedType, is_mapped

# These SDKs pass on keys that their TypedDicts do not name, and compatible providers rely on that.
_OPEN_PACKAGES = ("openai", "anthropic")
_QUALIFIERS = (Annotated, NotRequired, typing_extensions.ReadOnly)


def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    """Raises UnsupportedType, or Pydantic's own errors, as for a name that is not defined."""
    generator = _Generator()
    schema = generator.generate_schema(annotation)
    if "numpy" in sys.modules:
        generator.redo_array_fields()
    schema = generator.clean_schema(schema)
    built = {
        "__pydantic_core_schema__": schema,
        "__pydantic_validator__": SchemaValidator(schema),
        "__pydantic_serializer__": SchemaSerializer(schema),
    }
    return TypeAdapter(type("Declared", (), built))


def keys_of(typed_dict: Any) -> dict[str, Any]:
    """The type of each key of a TypedDict, under NotRequired where the key may be left out."""
    cls = typing.get_origin(typed_dict) or typed_dict
    keys = {}
    for name, hint in get_cls_type_hints(cls).items():
        keys[name] = hint = replace_types(hint, get_standard_typevars_map(typed_dict))
        while typing.get_origin(hint) in _QUALIFIERS:
            hint = typing.get_args(hint)[0]
        # `__required_keys__` cannot see a qualifier inside a postponed annotation.
        if name not in cls.__required_keys__ and typing.get_origin(hint) is not Required:
            keys[name] = NotRequired[keys[name]]
    return keys


# Pydantic has no public hook for a type nested in a user's class, and patching it would change the user's own
# models. Its generator may change in a minor version, which is why pyproject.toml allows only one.
with warnings.catch_warnings(action="ignore"):

    class _Generator(GenerateSchema):
        def __init__(self) -> None:
            super().__init__(ConfigWrapper(None))
            self._backports: dict[type, Any] = {}

        def redo_array_fields(self) -> None:
            """A model's schema was made with its class, where `arbitrary_types_allowed` left arrays opaque."""
            definitions = self.defs._definitions
            for ref, definition in list(definitions.items()):
                if any(map(_is_opaque_array, nodes_in(definition))):
                    definitions[ref] = rewrite(definition, self._with_array_fields)

        def _with_array_fields(self, node: Node) -> Node:
            if node["type"] != "model":
                return node
            cls = node["cls"]
            body = next((part for part in nodes_in(node) if part["type"] == "model-fields"), {})
            config = ConfigWrapper(cls.model_config | {"arbitrary_types_allowed": False}, check=False)
            with (
                self.model_type_stack.push(cls),
                self._ns_resolver.push(cls),
                self._config_wrapper_stack.push(config),
            ):
                for name, field in body.get("fields", {}).items():
                    parts = list(nodes_in(field["schema"]))
                    if any(map(_is_opaque_array, parts)) and not any(map(_has_own_json_form, parts)):
                        body["fields"][name] = self._generate_md_field_schema(
                            name, cls.model_fields[name], cls.__pydantic_decorators__
                        )
            return node

        def _unknown_type_schema(self, obj: Any) -> Any:
            cls = typing.get_origin(obj) or obj
            if hasattr(cls, "__attrs_attrs__") and not is_mapped(cls):
                return self._attrs_schema(obj, cls)
            if (schema := array_type_schema(obj)) is None:
                raise UnsupportedType(obj)
            return schema

        def _common_field_schema(self, name: str, *arguments: Any) -> Any:
            with self._at(name):
                return super()._common_field_schema(name, *arguments)

        def _typed_dict_schema(self, typed_dict_cls: Any, origin: Any) -> Any:
            cls = origin or typed_dict_cls
            if sys.version_info < (3, 12) and typing.is_typeddict(cls):
                if cls not in self._backports:
                    self._backports[cls] = _backport(cls)
                cls = self._backports[cls]
                typed_dict_cls, origin = (
                    (cls[typing.get_args(typed_dict_cls)], cls) if origin else (cls, None)
                )
            reference: Any = super()._typed_dict_schema(typed_dict_cls, origin)
            schema: Any = self.defs.get_schema_from_ref(reference["schema_ref"])  # None inside itself
            if schema and cls.__module__.partition(".")[0] in _OPEN_PACKAGES:
                schema["extra_behavior"] = "allow"
            return reference

        def _attrs_schema(self, obj: Any, cls: type) -> Any:
            ref = class_type_ref(obj, typing.get_origin(obj))
            with self.model_type_stack.push(obj), self.defs.get_definition_ref_schema(ref=ref) as seen:
                if seen is not None:
                    return seen

                def schema_of(name: str, hint: Any) -> Any:
                    with self._at(name), self._ns_resolver.push(cls):
                        return self.generate_schema(replace_types(hint, get_standard_typevars_map(obj)))

                hints = get_cls_type_hints(cls, ns_resolver=self._ns_resolver)
                schema = attrs_schema(cls, hints, schema_of, self._config_wrapper.extra)
                return self.defs.create_definition_reference_schema({**schema, "ref": ref})

        @contextlib.contextmanager
        def _at(self, field: str) -> Iterator[None]:
            try:
                yield
            except UnsupportedType as error:
                owner = self.model_type_stack.get()
                if is_mapped(owner) and not issubclass(owner, BaseModel):  # type: ignore[arg-type]
                    raise UnsupportedType(owner) from None  # a dataclass of `Mapped` fields
                error.path.insert(0, f"{getattr(owner, '__name__', '')}.{field}")
                raise


def _is_opaque_array(node: Node) -> bool:
    return node["type"] == "is-instance" and array_type_schema(node["cls"]) is not None


def _has_own_json_form(node: Node) -> bool:
    """Then the model's author has chosen how the value travels. Another model is redone in its own right."""
    published = (
        "pydantic_js_annotation_functions" in node.get("metadata", {}) or "json_schema_input_schema" in node
    )
    return published or node["type"] in ("union", "json-or-python", "model")


def _backport(cls: Any) -> Any:
    """The same class as a TypedDict of typing_extensions, the only kind that Pydantic takes on Python 3.11."""
    variables = getattr(cls, "__parameters__", ())
    bases = (typing_extensions.TypedDict, *([Generic[variables]] if variables else []))  # type: ignore[index]
    copy = types.new_class(cls.__name__, bases)
    for name, value in {**vars(cls), "__qualname__": cls.__qualname__}.items():
        if name not in ("__dict__", "__weakref__", "__orig_bases__"):
            setattr(copy, name, value)
    return copy
