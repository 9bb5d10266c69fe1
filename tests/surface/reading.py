"""The whole public surface, read from the product."""

import os
import tempfile
from unittest import mock

from tests.surface import commands, names, wire

READERS = (
    names.exports,
    commands.flags,
    commands.variables,
    commands.exit_codes,
    wire.meta_keys,
    wire.served,
    wire.problems,
    wire.proto,
    wire.channels,
    wire.telemetry,
)


def read_surface(readers=READERS):
    kept = {name: text for name, text in os.environ.items() if not name.startswith(("AGENTSERVE_", "OTEL_"))}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, kept | {"XDG_RUNTIME_DIR": folder}, clear=True),
    ):
        return {name: kind for read in readers for name, kind in read()}
