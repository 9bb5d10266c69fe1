"""The public Python names, with their members and parameters."""

import ast
import functools
import inspect
import re
import sys

import agentserve
from agentserve import messages, testing
from agentserve.client.errors import ResolveStep
from agentserve.client.resolution import Endpoint
from agentserve.descriptors.addresses import Addresses
from agentserve.server.settings.model import Settings
from tests.surface.snapshot import REQUIRED, default

# Not exported, since nobody makes one, but users read their members.
RETURNED = {
    "Server.addresses": Addresses,
    "Resolution.endpoints[]": Endpoint,
    "Resolution.steps[]": ResolveStep,
}
# The product makes these, so their constructors are internal.
HANDED_OVER = {
    *RETURNED,
    *("Call", "Caller", "Context", "Event", "Hit", "Hits", "Resolution"),
    *("SyncCaller", "SyncContext", "SyncTaskHandle", "TaskHandle"),
    *("ChildTask", "Files", "Memory", "TestCaller", "Tool"),
    *("SyncChildTask", "SyncFiles", "SyncMemory", "SyncTestCaller", "SyncTool"),
}
# Classes that the product's own parts also use. Only these members are for users.
ONLY = {
    "Agent": {"name", "skill", "version"},
    "Call": {"agent", "meta", "params", "peer", "principal", "request_id", "skill", "task_id", "transport"},
    "Credentials": {"bearer", "peer", "transport"},
    "Event": {"kind", "of", "value"},
    "Server": {"addresses", "asgi", "ca", "lifespan"},
    **dict.fromkeys(["APIKeys", "JWT", "MatrixSender", "MutualTLS", "UnixPeer"], frozenset()),
    **dict.fromkeys(["ClientCredentials", "Consent", "TokenExchange"], frozenset()),
}
INTERNAL = {
    *("CODE", "STATUS", "dialling", "losing", "upstream", "model_config"),
    *("from_event", "from_frame", "may_send_credentials", "spend", "skill_named"),
}
PROTOCOLS = {"__aenter__", "__enter__", "__aiter__", "__bool__"}
_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: "positional {}",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "positional or keyword {}",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
}


def exports():
    homes = {name: module for module in (messages, agentserve, testing) for name in module.__all__}
    exported = {name: getattr(module, name) for name, module in homes.items()}
    for name, value in (exported | RETURNED).items():
        label = "python " + f"{homes.get(name, agentserve).__name__}.{name}".removeprefix("agentserve.")
        if inspect.isclass(value) and value.__module__.startswith("agentserve"):
            yield from _class(label, name, value, exported)
        elif inspect.isfunction(value):
            yield from _function(label, value)
        else:
            yield label, "type alias"
    for name, field in Settings.model_fields.items():
        yield default(f"python Server > {name}=", field.get_default(call_default_factory=True))


def _class(label, name, cls, exported):
    yield label, "class"
    for base in cls.__mro__[1:]:
        if base in exported.values() or base in (Exception, ValueError, dict, list, tuple):
            yield f"{label} > subclass of {base.__name__}", "base"
    if name not in HANDED_OVER and (inspect.isfunction(cls.__init__) or issubclass(cls, tuple)):
        yield from _parameters(label, inspect.signature(cls).parameters.values(), cls.__init__)
    for position, field in enumerate(getattr(cls, "_fields", ())):
        yield f"{label} > [{position}]", field
    for member in _members(cls):
        if member in PROTOCOLS:
            yield f"{label} > {member}", "method"
        elif _is_public(member) and member in ONLY.get(name, [member]):
            found = inspect.getattr_static(cls, member, None)
            if isinstance(found, classmethod | staticmethod):
                yield from _function(f"{label} > {member}", getattr(cls, member), "class ")
            elif inspect.isfunction(found):
                yield from _function(f"{label} > {member}", found, skip=1)
            else:
                yield f"{label} > {member}", "attribute"


def _is_public(member):
    return member == "__call__" or not (member.startswith("_") or member in INTERNAL)


def _members(cls):
    """Only our own classes count, since those of Python and of libraries differ between their releases."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("agentserve")]
    if issubclass(cls, Exception):  # each of its bases is listed itself
        own = [cls]
    return {name for base in own for name in (*vars(base), *inspect.get_annotations(base), *_assigned(base))}


@functools.cache
def _assigned(cls):
    """The attributes that its methods set on `self`."""
    module = ast.parse(inspect.getsource(sys.modules[cls.__module__]))
    bodies = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__]
    return {
        node.attr
        for body in bodies
        for node in ast.walk(body)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    }


def _function(label, function, prefix="", skip=0):
    kind = prefix + ("async function" if inspect.iscoroutinefunction(function) else "function")
    yield label, kind + (REQUIRED if getattr(function, "__isabstractmethod__", False) else "")
    yield from _parameters(label, list(inspect.signature(function).parameters.values())[skip:], function)


def _parameters(label, parameters, function):
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{label} > *", "any"
        elif parameter.kind is parameter.VAR_KEYWORD:
            if typed := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
                for keyword in function.__globals__[typed[1]].__annotations__:
                    yield f"{label} > {keyword}=", "keyword"
            yield f"{label} > **", "any"
        elif not parameter.name.startswith("_") and parameter.name not in INTERNAL:
            # No caller knows the name of a parameter that is only positional.
            name = f"#{position}" if parameter.kind is parameter.POSITIONAL_ONLY else f"{parameter.name}="
            required = REQUIRED if parameter.default is parameter.empty else ""
            yield f"{label} > {name}", _KINDS[parameter.kind].format(position) + required
            if not required:
                yield default(f"{label} > {name}", parameter.default)
