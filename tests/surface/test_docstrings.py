"""An editor has something to show for every public name."""

import functools
import inspect
import re

import agentserve
from agentserve import messages, testing
from tests.surface import names, snapshot

ROUTINES = (property, functools.cached_property, classmethod, staticmethod)
source_of = functools.cache(inspect.getsource)


def undocumented():
    exported = {
        name: getattr(module, name) for module in (agentserve, messages, testing) for name in module.__all__
    }
    owners = exported | names.RETURNED
    for label, kind in snapshot.load().items():
        name, *parts = (
            label.removeprefix("python ").removeprefix("testing.").removeprefix("messages.").split(" > ")
        )
        if not label.startswith("python ") or kind == "type alias" or len(parts) > 1:
            continue
        found = inspect.getattr_static(owners[name], parts[0], None) if parts else owners[name]
        if parts and not (inspect.isfunction(found) or isinstance(found, ROUTINES)):
            if kind == "attribute" and name in exported and not is_described(owners[name], parts[0]):
                yield label
        # Dataclasses and named tuples make up one that only repeats their signature.
        elif names.PROTOCOLS.isdisjoint(parts) and (found.__doc__ or f"{name}(").startswith(f"{name}("):
            yield label


def is_described(cls, attribute):
    """By a string on the line after its assignment, which is where editors look."""
    own = (base for base in cls.__mro__ if base.__module__.startswith("agentserve"))
    described = re.compile(rf'^ +(self\.)?{attribute}\b ?[:=].*\n(?:(?: {{8}}.*\n)+ {{4}}\)\n)? +"""', re.M)
    return any(described.search(source_of(base)) for base in own)


def test_every_public_class_function_method_and_attribute_has_a_docstring():
    assert list(undocumented()) == []


def test_a_lost_docstring_is_named(monkeypatch):
    monkeypatch.setattr(agentserve.TaskHandle.cancel, "__doc__", None)
    monkeypatch.setattr(agentserve.Grant, "__doc__", "Grant(origin, agent, skill)")
    assert list(undocumented()) == ["python Grant", "python TaskHandle > cancel"]
