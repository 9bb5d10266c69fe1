"""A real PostgreSQL on loopback, which can be killed and started again on the same data, and a real PgBouncer."""

import asyncio
import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psutil

ROLE, PASSWORD, DATABASE = "agents", "hunter2-of-the-tests", "agents"


def program(name):
    """Debian keeps PostgreSQL's off the path."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, debian), "/usr/sbin"]))
    assert found, f"{name} is not installed; `scripts/test --all` brings it in"
    return found


def execute(url, *statements):
    """The rows of the last. It may be called with a loop running."""

    async def run():
        connection = await asyncpg.connect(url, statement_cache_size=0, timeout=30)
        try:
            return [[tuple(row) for row in await connection.fetch(one)] for one in statements][-1]
        finally:
            connection.terminate()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(run())).result()


class _Service:
    """Both programs refuse root, so root runs them as `nobody`, who cannot reach pytest's folders."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="as-pg-", dir="/tmp"))
        self.process, self._as = None, {"cwd": self.folder}
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        # Bound but not listening, so that nothing else is given the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"postgresql://{ROLE}:{PASSWORD}@127.0.0.1:{self.port}/{DATABASE}"
        self.log = self.folder / "log"

    def __enter__(self):
        try:
            self._prepare()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        self._reservation.close()
        shutil.rmtree(self.folder)

    def private_file(self, name, content):
        (path := self.folder / name).write_bytes(content)
        path.chmod(0o600)
        os.chown(path, self._as.get("user", -1), -1)
        return path

    def _run(self, command, url):
        with self.log.open("a") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **self._as)
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(OSError, asyncpg.CannotConnectNowError, asyncpg.PostgresConnectionError):
                execute(url, "SELECT")
                return self
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)


class PostgresServer(_Service):
    """`url` is that of a role with no rights but to its own database. `options` are lines of postgresql.conf."""

    def __init__(self, login: str = "scram-sha-256", **options: object):
        super().__init__()
        self._login = login
        self.data = self.folder / "data"
        self.options = {"listen_addresses": "127.0.0.1", "port": self.port, "max_connections": 200}
        # Shared memory in files of the folder, so that a kill leaves none behind.
        self.options |= {"unix_socket_directories": self.folder, "dynamic_shared_memory_type": "mmap"}
        self.options |= options

    def _prepare(self):
        flags = [
            "-U",
            "postgres",
            "--auth-local=trust",
            f"--auth-host={self._login}",
            "-E",
            "UTF8",
            "--locale=C",
        ]
        command = [program("initdb"), "--no-sync", *flags, self.data]
        made = subprocess.run(command, capture_output=True, text=True, **self._as)
        assert made.returncode == 0, made.stderr
        self.start()
        role = f"CREATE ROLE {ROLE} LOGIN PASSWORD '{PASSWORD}'"
        execute(self._superuser("postgres"), role, f"CREATE DATABASE {DATABASE} OWNER {ROLE}")

    def __exit__(self, *exception):
        self.stop(signal.SIGQUIT)
        super().__exit__()

    def administer(self, *statements):
        return execute(self._superuser(DATABASE), *statements)

    def start(self):
        flags = [f"--{name}={value}" for name, value in self.options.items()]
        return self._run([program("postgres"), "-D", self.data, *flags], self._superuser("postgres"))

    def stop(self, how=signal.SIGINT):
        """As for an upgrade: sessions are ended with an error, and the data is left clean."""
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait()

    def kill(self):
        """As a crash would: only what reached the write-ahead log comes back."""
        if self.process is None or self.process.poll() is not None:
            return
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
        children = psutil.Process(self.process.pid).children()
        for process in (*children, self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        for child in children:  # a new server refuses to start beside one of them
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def _superuser(self, database):
        return f"postgresql://postgres@/{database}?host={self.folder}&port={self.port}"


class PgBouncer(_Service):
    """In transaction mode, in front of `server`."""

    def __init__(self, server: PostgresServer, login: str = "scram-sha-256"):
        super().__init__()
        self._server, self._login = server, login

    def _prepare(self):
        users = self.private_file("users", f'"{ROLE}" "{PASSWORD}"\n'.encode())
        lines = [
            *("[databases]", f"{DATABASE} = host=127.0.0.1 port={self._server.port}", "[pgbouncer]"),
            *("listen_addr = 127.0.0.1", f"listen_port = {self.port}", "unix_socket_dir ="),
            *(f"auth_type = {self._login}", f"auth_file = {users}", "max_client_conn = 500"),
            # Successive transactions of a client then meet different sessions.
            *("pool_mode = transaction", "server_round_robin = 1", "min_pool_size = 3"),
        ]
        settings = self.private_file("pgbouncer.ini", "\n".join(lines).encode())
        self._run([program("pgbouncer"), settings], self.url)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
