"""What the package imports is declared, and the private parts of libraries that it uses are as it expects."""

import ast
import io
import socket
import ssl
import sys
import time
import tomllib
from email.utils import formatdate
from importlib import metadata

import anyio.abc
import hishel
import httpcore2
import httpx2
import pytest
from dotenv.parser import parse_stream
from hishel._core._headers import parse_cache_control
from hishel._core._spec import get_age, get_freshness_lifetime
from httpcore2._backends.anyio import AnyIOStream
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, SecretStr, TypeAdapter

from tests.support.processes import ROOT
from tests.surface import source

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {
    canonicalize_name(requirement.name): requirement
    for listed in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, listed)
}
PROVIDERS = metadata.packages_distributions()
USERS_OWN = {"PIL", "attr", "pandas", "sqlalchemy"}  # imported only for a value or a type that uses it
# Beside those that a private name is imported from.
PRIVATELY_USED = {
    *("aiomqtt", "httpx2", "mcp", "paho-mqtt", "pydantic", "python-dotenv", "uvicorn"),
    # tests/adapters checks the parts of these.
    *("langchain-core", "langgraph", "langgraph-checkpoint", "langgraph-prebuilt", "openai-agents"),
}


def imported():
    """Each outside name that the package imports, in parts."""
    for module, node in source.nodes_by_module():
        if isinstance(node, ast.Import | ast.ImportFrom) and "_pb2" not in module:
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                if (parts := list(filter(None, parts)))[0] not in {*sys.stdlib_module_names, "agentserve"}:
                    yield parts


def providers(package):
    return set(map(canonicalize_name, PROVIDERS.get(package, ())))


def test_all_that_is_imported_is_declared():
    packages = {parts[0] for parts in imported()}
    assert {package for package in packages if not providers(package) & DECLARED.keys()} == USERS_OWN


def test_a_library_whose_private_parts_are_used_is_capped_at_its_minor_version():
    private = [parts[0] for parts in imported() if any(part.startswith("_") for part in parts)]
    for name in PRIVATELY_USED.union(*map(providers, private)):
        tested, allowed = Version(metadata.version(name)), DECLARED[name].specifier
        assert (tested in allowed, f"{tested.major}.{tested.minor + 1}" in allowed) == (True, False), name


def test_hishel_works_out_how_long_a_response_is_fresh():
    headers = {"cache-control": "max-age=6000, no-cache", "date": formatdate(time.time() - 1000, usegmt=True)}
    response, read = (
        hishel.Response(200, hishel.Headers(headers)),
        parse_cache_control(headers["cache-control"]),
    )
    assert (read.max_age, read.no_cache, read.no_store) == (6000, True, False)
    assert get_freshness_lifetime(response, is_cache_shared=False) == 6000
    assert get_age(response) == pytest.approx(1000, abs=200)


async def test_httpcore_takes_a_socket_that_is_already_connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connected = socket.create_connection(listener.getsockname())
        stream = AnyIOStream(await anyio.abc.SocketStream.from_socket(connected))
        with listener.accept()[0] as peer:
            peer.sendall(b"tea")
            assert await stream.read(3) == b"tea"
        await stream.aclose()


def test_an_httpx_transport_holds_nothing_but_its_pool():
    transport = httpx2.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    assert {name: type(part) for name, part in vars(transport).items()} == {
        "_pool": httpcore2.AsyncConnectionPool
    }


def test_dotenv_tells_where_a_line_is_faulty():
    good, bad = parse_stream(io.StringIO("PRICE=$2\n\nnot a binding\n"))
    assert (good.key, good.value, good.error) == ("PRICE", "$2", False)
    assert (bad.error, bad.original.line, bad.original.string) == (True, 2, "\nnot a binding\n")


def test_pydantic_keeps_the_names_that_schemas_and_snapshots_look_for():
    class Private(BaseModel):
        _count: int = 0

    assert vars(SecretStr("tea")) == {"_secret_value": "tea"}
    assert "_serialize_secret" in repr(TypeAdapter(SecretStr).core_schema)
    assert Private.model_post_init.__name__ == "init_private_attributes"
