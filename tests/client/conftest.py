import asyncio
import json
import os
import sys
from typing import NamedTuple

import pytest

from agentserve import cli


@pytest.fixture(autouse=True)
def no_system_authorities(monkeypatch):
    """No test here relies on them, and each client would spend longer reading them than calling."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def value(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def shell(capsys, monkeypatch):
    """Runs a command on a thread, with `stdin` in a real pipe."""

    async def run(*arguments, stdin=None, left_open=False):
        def main():
            with pytest.raises(SystemExit) as exited:
                cli.main([str(argument) for argument in arguments])
            return exited.value.code

        reading, writing = os.pipe()
        with open(writing, "wb", buffering=0) as feed, open(reading) as pipe, open(os.devnull) as nothing:
            feed.write(stdin or b"")
            if not left_open:
                feed.close()
            monkeypatch.setattr(sys, "stdin", nothing if stdin is None else pipe)
            return Outcome(await asyncio.to_thread(main), *capsys.readouterr())

    return run
