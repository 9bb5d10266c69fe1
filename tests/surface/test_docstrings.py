"""An editor has something to show for every public name."""

import functools
import inspect

import agentserve
from agentserve import messages, testing
from tests.surface import names, snapshot

ROUTINES = (property, functools.cached_property, classmethod, staticmethod)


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
        if parts and (
            parts[0] in names.PROTOCOLS or not (inspect.isfunction(found) or isinstance(found, ROUTINES))
        ):
            continue
        # Dataclasses and named tuples make up one that only repeats their signature.
        if not found.__doc__ or found.__doc__.startswith(f"{name}("):
            yield label


def test_every_public_class_function_method_and_property_has_a_docstring():
    assert list(undocumented()) == []


def test_a_lost_docstring_is_named(monkeypatch):
    monkeypatch.setattr(agentserve.TaskHandle.cancel, "__doc__", None)
    monkeypatch.setattr(agentserve.Grant, "__doc__", "Grant(origin, agent, skill)")
    assert list(undocumented()) == ["python Grant", "python TaskHandle > cancel"]
