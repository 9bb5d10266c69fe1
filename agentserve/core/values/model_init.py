"""Holds a model that has an `__init__` of its own to the same validation as any other.

Pydantic hands such a model the raw JSON and trusts it. One that calls `super().__init__` is validated without
the wire's rules, and one that does not, such as an SQLModel table, is not validated at all.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import core_schema

from agentserve.core.values.checking import fault_at
from agentserve.core.values.nodes import Node, nodes_in, rewrite
from agentserve.core.values.unsupported import is_mapped

Validate = Callable[[Any], Any]

# How code fails on input of the wrong shape.
_UNCHECKED = (TypeError, LookupError, AttributeError)


def with_validated_init(node: Node) -> Node:
    """To be applied to each node of a schema, from the inside out."""
    if node["type"] == "model" and node.get("custom_init") and not node.get("root_model"):
        fields = {key: value for key, value in node.items() if key not in ("ref", "post_init")}
        fields |= {
            "cls": _Fields,
            "custom_init": False,
            "schema": _guarded(rewrite(node["schema"], _for_python)),
        }
        build = _Builder(node["cls"])
        return dict(core_schema.with_info_wrap_validator_function(build, fields, ref=node.get("ref")))
    if node["type"] == "dataclass" and is_mapped(node["cls"]):  # Pydantic would skip SQLAlchemy's `__init__`
        fields = {key: value for key, value in node.items() if key != "ref"} | {"post_init": False}
        for part in nodes_in(fields["schema"]):
            if part["type"] == "dataclass-args":
                part["collect_init_only"] = False
                break
        return dict(
            core_schema.no_info_after_validator_function(dataclasses.replace, fields, ref=node.get("ref"))
        )
    if node["type"] == "function-after" and node["schema"]["type"] == "function-wrap":
        build = node["schema"]["function"]["function"]
        if isinstance(build, _Builder) and build.take(node["function"]):
            return node["schema"] | {key: node[key] for key in ["ref"] if key in node}  # type: ignore[no-any-return]
    return node


def _for_python(node: Node) -> Node:
    """`__init__` may pass on any Python value, such as a Path."""
    if node["type"] != "json-or-python":
        return node
    return node | {"json_schema": node["python_schema"]}


def _guarded(node: Node) -> Node:
    """If a model's `before` validator fails on faulty input, as LangChain's do, the faults are reported."""
    if node["type"] != "function-before":
        return node
    before = node["function"]

    def guarded(given: Any, validate: Validate, info: Any) -> Any:
        try:
            changed = _call(before, given, info)
        except _UNCHECKED:
            validate(given)
            raise
        return validate(changed)

    return dict(core_schema.with_info_wrap_validator_function(guarded, _guarded(node["schema"])))


def _call(validator: Node, value: Any, info: Any) -> Any:
    return validator["function"](value, *([info] if validator["type"] == "with-info" else []))


class _Fields:
    """Receives a model's validated fields, without any of the model's own code being run."""

    __slots__ = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
    __pydantic_extra__: dict[str, Any] | None
    __pydantic_fields_set__: set[str]


class _Builder:
    def __init__(self, cls: Any) -> None:
        self.__name__ = cls.__name__  # Pydantic labels a union's branch with it
        self.cls = cls
        self._after: list[Node] = []
        self._keys = {
            name: next(key for key in (field.validation_alias, field.alias, name) if isinstance(key, str))
            for name, field in cls.model_fields.items()
        }
        self._relationships = getattr(cls, "__sqlmodel_relationships__", ())
        manager, sqlmodel = getattr(cls, "_sa_class_manager", None), sys.modules.get("sqlmodel")
        self._is_plain_table = bool(
            manager and sqlmodel and manager.original_init is sqlmodel.SQLModel.__init__
        )

    def take(self, function: Node) -> bool:
        """Take over one of the model's `after` validators, as its `__init__` may use what they have set."""
        own = [one.func for one in self.cls.__pydantic_decorators__.model_validators.values()]
        if taken := function["function"] in own:
            self._after.append(function)
        return taken

    def __call__(self, given: Any, validate: Validate, info: Any) -> Any:
        if isinstance(given, self.cls):
            return given
        if not isinstance(given, dict):
            return self.finish(self._empty(), validate(given), info)
        for name in self._relationships:
            if given.get(name):
                raise fault_at([name], "A relationship cannot be sent. Send its foreign key")
        if self._is_plain_table:
            fields = validate(given)
            return self.finish(self._empty(), fields, info)
        try:
            return self._by_init(given, validate, info)
        except _UNCHECKED:
            self._blame_input(given, validate)
            raise

    def _empty(self) -> Any:
        if not is_mapped(self.cls):
            return object.__new__(self.cls)
        with sys.modules["sqlmodel._compat"].partial_init():  # as SQLModel's own `model_validate` does
            return self.cls()

    def _by_init(self, given: dict[str, Any], validate: Validate, info: Any) -> Any:
        instance = self.cls.__new__(self.cls, **given)
        if type(instance) is not self.cls:
            return self.cls(**given)
        validator = vars(instance)["__pydantic_validator__"] = _InitValidator(self, given, validate, info)
        try:
            instance.__init__(**given)
        finally:
            vars(instance).pop("__pydantic_validator__", None)
        if validator.result is not None:
            return validator.result
        held = vars(instance)
        chosen = getattr(instance, "__pydantic_fields_set__", None) or held
        fields = validate(
            given | {key: held[name] for name, key in self._keys.items() if name in chosen and name in held}
        )
        # A default stays as `__init__` saw it.
        fields.__dict__.update({name: held[name] for name in self._keys.keys() - chosen if name in held})
        return self.finish(instance, fields, info, post_init=not hasattr(instance, "__pydantic_private__"))

    def finish(self, instance: Any, fields: _Fields, info: Any, post_init: bool = True) -> Any:
        """Give the instance its fields, and then run what the model does after validation."""
        for name, value in vars(fields).items():
            if is_mapped(self.cls):
                object.__setattr__(instance, name, value)  # so that SQLAlchemy sees it
            else:
                vars(instance)[name] = value
        object.__setattr__(instance, "__pydantic_extra__", fields.__pydantic_extra__)
        object.__setattr__(instance, "__pydantic_fields_set__", fields.__pydantic_fields_set__)
        if post_init:
            object.__setattr__(instance, "__pydantic_private__", None)
            if self.cls.__pydantic_post_init__:
                instance.model_post_init(None)
        for after in self._after:
            instance = _call(after, instance, info)
        return instance

    def _blame_input(self, given: dict[str, Any], validate: Validate) -> None:
        """The model's own code has failed on unchecked input. Raises the input's faults, if it has any."""
        validate(given)
        try:
            inspect.signature(self.cls.__init__).bind(None, **given)
        except TypeError as error:
            raise ValueError(f"{self.cls.__name__} cannot be made of these keys: {error}") from None


class _InitValidator:
    """Shadows the class's validator on one instance, where `BaseModel.__init__` looks for it."""

    def __init__(self, builder: _Builder, given: dict[str, Any], validate: Validate, info: Any) -> None:
        self._builder, self._given, self._validate, self._info = builder, given, validate, info
        self._own = builder.cls.__pydantic_validator__
        self.result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def validate_python(self, data: Any, *, self_instance: Any = None, **options: Any) -> Any:
        if self_instance is None or any(options.values()):
            self.result = self._own.validate_python(data, self_instance=self_instance, **options)
            return self.result
        named = data if isinstance(data, dict) else {}
        added = {key for key in named if key not in self._given or named[key] is not self._given[key]}
        try:
            fields = self._validate(data)
        except ValidationError as error:
            if not all(fault["loc"] and fault["loc"][0] in added for fault in error.errors()):
                raise
            # The faults are all in what `__init__` has added, which did not come by the wire.
            self.result = self._own.validate_python(data, self_instance=self_instance)
        else:
            self.result = self._builder.finish(self_instance, fields, self._info)
        return self_instance
