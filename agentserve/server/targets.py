"""Finds the agents that a command's TARGET names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

from agentserve.core.definition.agents import Agent
from agentserve.core.definition.callables import name_of
from agentserve.core.definition.catalog import as_agents
from agentserve.core.definition.option_rules import agent_name_from
from agentserve.core.definition.skills import marked_members, options_of
from agentserve.core.problems import SetupError, suggestion


def load_agents(target: str) -> list[Agent]:
    """`app:name`, `app` or `path/app.py`. A SetupError's cause, if any, is the user's own exception."""
    source, _, attribute = target.partition(":")
    module = _import(source)
    name = agent_name_from(Path(source).stem if source.endswith(".py") else source)
    if not attribute:
        return _find_agents(module, name)
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise SetupError(
            f"{source} has nothing named {attribute!r}." + suggestion(attribute, vars(module))
        ) from None
    return _agents_in(found, name)


def _find_agents(module: ModuleType, name: str) -> list[Agent]:
    for attribute in ("agents", "agent"):
        found = getattr(module, attribute, None)
        usable = isinstance(found, Agent | list | tuple) or _is_own_function(found, module)
        if usable and options_of(found) is None:
            return _agents_in(found, name)
    defined = list(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Agent)))
    offered = [skill.function for agent in defined for skill in agent.offered]
    marked = [skill.function for skill in marked_members(module)]
    if defined:
        # Any guess would drop a skill, or serve it without its agent's access rules.
        if strays := [name_of(function) for function in marked if function not in offered]:
            raise SetupError(
                f"{module.__name__} has the agent {defined[0].name!r}, and also @skill functions that are in no "
                f"agent: {', '.join(strays)}. Add them to an agent, or list what to serve in `agents = [...]`."
            )
        return defined
    if marked:
        summary = (module.__doc__ or "").strip().partition("\n\n")[0]
        return [Agent(name, skills=marked, description=summary or None)]
    raise SetupError(
        f"{module.__name__} has no `agents`, no `agent` and no @skill functions. "
        "Decorate a function with @skill, or name the agent as in app:my_agent."
    )


def _is_own_function(value: object, module: ModuleType) -> bool:
    """Another framework's object may well be called `agent`."""
    return inspect.isfunction(value) and getattr(value, "__module__", None) == module.__name__


def _agents_in(found: object, name: str) -> list[Agent]:
    if options_of(found) is not None:
        return [Agent(name, skills=[found])]
    try:
        return as_agents(found)  # type: ignore[arg-type]
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"The function that makes the agents failed: {error!r}") from error


def _import(source: str) -> ModuleType:
    is_path = source.endswith(".py") or os.sep in source
    path = Path(source if source.endswith(".py") else f"{source.rstrip(os.sep)}.py").absolute()
    if is_path and not path.is_file():
        raise SetupError(f"There is no file {path}.")
    if not source or (not is_path and source.startswith(".")):
        raise SetupError(f"{source!r} names no module. Give one as app, app:agents or path/app.py.")
    sys.path[:0] = [folder for folder in {str(path.parent): 0, os.getcwd(): 0} if folder not in sys.path[:2]]
    try:
        return (
            _import_file(path)
            if is_path or (path.is_file() and "." not in source)
            else importlib.import_module(source)
        )
    except SetupError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            nearby = suggestion(source, (file.stem for file in Path.cwd().glob("*.py")))
            raise SetupError(
                f"There is no module {source!r} in {os.getcwd()} or on the Python path.{nearby}"
            ) from None
        raise SetupError(f"Importing {source} failed: {error!r}") from error


def _import_file(path: Path) -> ModuleType:
    """Under its own name, so that its neighbours can import it, unless a loaded module has that name."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
