"""Finds the agents that a command's TARGET names."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from agentserve.adapters.frameworks import KINDS, is_framework_agent
from agentserve.core.definition.agents import Agent
from agentserve.core.definition.callables import name_of
from agentserve.core.definition.catalog import as_agents
from agentserve.core.definition.option_rules import agent_name_from
from agentserve.core.definition.skills import marked_members, options_of
from agentserve.core.problems import SetupError, quoted, suggestion
from agentserve.server.imported_files import report_imports
from agentserve.server.importing import INIT, SOURCE_FOLDER, import_file, load_once, search_first, search_last


def load_agents(target: str) -> list[Agent]:
    """A module, a file or a package's folder, and perhaps `:name`. A SetupError's cause is the user's own."""
    report_imports()
    source, _, attribute = target.partition(":")
    module = _import(source)
    folder = _folder_of(source)
    name = agent_name_from(folder.name if folder else Path(source).stem if source.endswith(".py") else source)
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
    if is_framework_agent(found := getattr(module, "agent", None)):
        return _agents_in(found, name)
    raise SetupError(
        f"{module.__name__} has no `agents`, no `agent` and no @skill functions. "
        "Decorate a function with @skill, or name the agent as in app:my_agent."
    )


def _is_own_function(value: object, module: ModuleType) -> bool:
    """Another framework's object may well be called `agent`."""
    return inspect.isfunction(value) and getattr(value, "__module__", None) == module.__name__


def _may_make_agents(value: object) -> bool:
    """An object whose call needs a prompt is an agent of a framework that we do not know."""
    if not callable(value):
        return False
    if inspect.isroutine(value):
        return True  # calling it names the argument that is missing
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _agents_in(found: object, name: str) -> list[Agent]:
    if is_framework_agent(found):
        from agentserve.adapters.serving import chat

        found = chat(found)
    if options_of(found) is not None:
        return [Agent(name, skills=[found])]
    if not (isinstance(found, Agent | Sequence) or _may_make_agents(found)):
        raise SetupError(
            f"Expected an Agent, a list of them, a function that returns either, a skill, {KINDS}, "
            f"but got {quoted(found)}."
        )
    try:
        return as_agents(found)  # type: ignore[arg-type]
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"The function that makes the agents failed: {error!r}") from error


def _import(source: str) -> ModuleType:
    is_path = source.endswith(".py") or os.sep in source
    path, folder = _file_of(source), _folder_of(source)
    if folder is not None and not (folder / INIT).is_file():
        raise SetupError(f"{folder} has no {INIT}. Name the file that has the agents, as in path/app.py.")
    if is_path and folder is None and not path.is_file():
        raise SetupError(f"There is no file {path}.")
    if not source or (not is_path and source.startswith(".")):
        raise SetupError(f"{source!r} names no module. Give one as app, app:agents or path/app.py.")
    try:
        if folder is not None:
            return import_file(folder / INIT, as_package=True)
        if is_path or (path.is_file() and "." not in source):
            return import_file(path)
        return _import_module(source)
    except SetupError:
        raise
    except Exception as error:
        if _is_missing(source, error):
            nearby = suggestion(source, (file.stem for file in Path.cwd().glob("*.py")))
            raise SetupError(
                f"There is no module {source!r} in {os.getcwd()}, in its {SOURCE_FOLDER} folder "
                f"or on the Python path.{nearby}"
            ) from None
        raise SetupError(f"Importing {source} failed: {error!r}") from error


def _file_of(source: str) -> Path:
    return Path(source if source.endswith(".py") else f"{source.rstrip(os.sep)}.py").absolute()


def _folder_of(source: str) -> Path | None:
    """The folder that a path names. `path/app` is `path/app.py`, if there is one."""
    is_folder = os.sep in source and os.path.isdir(source) and not _file_of(source).is_file()
    return Path(os.path.abspath(source)) if is_folder else None


def _import_module(name: str) -> ModuleType:
    """From the Python path, or else from the project's own folders."""
    here, parts = Path.cwd(), name.split(".")
    search_first(here)
    if parts[0] == SOURCE_FOLDER:  # `src.shop.app` may call its package `shop`
        search_last(here / SOURCE_FOLDER)
        load_once(here / SOURCE_FOLDER)
    found = (
        (file, root / parts[0])
        for root in (here, here / SOURCE_FOLDER)
        for file in (root.joinpath(*parts, INIT), root.joinpath(*parts[:-1], f"{parts[-1]}.py"))
        if file.is_file()
    )
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not _is_missing(name, error) or (own := next(found, None)) is None:
            raise
    file, top = own
    return import_file(file, top if file.is_relative_to(top) else None)


def _is_missing(name: str, error: Exception) -> bool:
    return isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
