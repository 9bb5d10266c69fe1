"""What the first release stored, in `format-1`. Never edit those files: a new format gets a new folder.

They are dumps of running servers, with the times moved back and retention set to a century. Their keys and
secrets were made for these tests and guard nothing. `facts.json` holds what those servers told their callers,
and `half-done.json` the same for `half-done.*`.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

FOLDER = Path(__file__).with_name("format-1")
FACTS = json.loads((FOLDER / "facts.json").read_text())


def text_of(name, site):
    """The URLs in a dump are pointed at the test's own site."""
    return (FOLDER / name).read_text(encoding="utf-8").replace("site.invalid", site.host)


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(script)


def run_redis(server, lines):
    with server.client() as client:
        for line in lines.splitlines():
            client.execute_command(*(part.encode("latin-1") for part in json.loads(line)))


def redis_contents(server):
    with server.client() as client:
        return {key: client.dump(key) for key in client.keys("agentserve:[^d]*")}  # all but Docket's
