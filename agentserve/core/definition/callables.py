"""What can be learnt about a user's callable, once, at start-up."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any

from agentserve.core.problems import DefinitionError

UNRESOLVED = "Define or import that name at the top level of the module, outside `if TYPE_CHECKING`."


def layers(function: Any) -> Iterator[Any]:
    """The callable, then each thing that it wraps, down to the function that the user wrote."""
    while True:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not (inspect.isfunction(function) or inspect.isroutine(function) or inspect.isclass(function)):
            function = function.__call__
        else:
            return


def name_of(function: Any) -> str:
    for layer in layers(function):
        if hasattr(layer, "__name__"):
            return str(layer.__name__)
        if not isinstance(layer, functools.partial):
            break
    return type(layer).__name__


def docstring_of(function: Any) -> str:
    written = (
        inspect.getdoc(layer) for layer in layers(function) if not isinstance(layer, functools.partial)
    )
    return next((text for text in written if text and text != "Call self as a function."), "")


def is_async(function: Any) -> bool:
    """A plain wrapper around async code only hands on its coroutine, so it counts as async."""
    return any(
        inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer) for layer in layers(function)
    )


def is_generator(function: Any) -> bool:
    return any(
        inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer) for layer in layers(function)
    )


def signature_of(function: Callable[..., Any], *, with_result: bool = False) -> inspect.Signature:
    """The signature, with annotations resolved in the module that wrote them. A missing one is Any.

    The result's is resolved only `with_result`, and that of a `Depends` parameter only if it can be.
    """
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise DefinitionError(
            f"its signature cannot be read ({error}). Wrap it in a typed function."
        ) from None
    *_, written = layers(function)
    module = sys.modules.get(getattr(written, "__module__", ""))
    namespace = getattr(written, "__globals__", None) or getattr(module, "__dict__", {})
    fixed = fixed_arguments(function)
    parameters = [
        parameter.replace(annotation=_parameter_type(parameter, namespace))
        for name, parameter in signature.parameters.items()
        if name not in fixed
    ]
    if not with_result:
        return signature.replace(parameters=parameters)
    returned = function if inspect.isclass(function) else signature.return_annotation
    return signature.replace(
        parameters=parameters, return_annotation=_resolve(returned, namespace, "the result")
    )


def fixed_arguments(function: Any) -> dict[str, Any]:
    """What `functools.partial` has bound by name. It may be a secret, so callers neither see nor set it."""
    partials = [layer for layer in layers(function) if isinstance(layer, functools.partial)]
    return {name: value for layer in reversed(partials) for name, value in layer.keywords.items()}


def split_annotated(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type and its marks, looking through aliases made by the `type` statement."""
    if type(annotation).__name__ == "TypeAliasType":  # of typing or typing_extensions
        return split_annotated(annotation.__value__)
    if typing.get_origin(annotation) is Annotated:
        bare, marks = split_annotated(annotation.__origin__)
        return bare, (*marks, *annotation.__metadata__)
    return annotation, ()


def without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        others = [choice for choice in typing.get_args(annotation) if choice is not NoneType]
        if len(others) == 1:
            return others[0]
    return annotation


def _parameter_type(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    try:
        return _resolve(parameter.annotation, namespace, f"parameter {parameter.name!r}")
    except DefinitionError:
        # Nothing reads the type of what `Depends` provides, so it may be imported under TYPE_CHECKING.
        for mark in (*_marks_alone(parameter.annotation, namespace), parameter.default):
            if callable(getattr(mark, "provider", None)):
                return Annotated[Any, mark]
        raise


def _marks_alone(annotation: Any, namespace: dict[str, Any]) -> tuple[Any, ...]:
    """What `Annotated` adds to a type that cannot be resolved."""
    try:
        while isinstance(annotation, str):  # twice for a quoted annotation that is also postponed
            tree = ast.parse(annotation, mode="eval")
            for node in ast.walk(tree):
                if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("Annotated"):
                    node.slice.elts[0] = ast.Name("object")  # type: ignore[attr-defined]
            annotation = eval(ast.unparse(tree), namespace)
    except Exception:
        return ()
    return split_annotated(without_none(annotation))[1]


def _resolve(annotation: Any, namespace: dict[str, Any], where: str) -> Any:
    if annotation is inspect.Signature.empty:
        return Any
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except Exception as error:
        raise DefinitionError(f"the type of {where} cannot be resolved ({error}). {UNRESOLVED}") from None
