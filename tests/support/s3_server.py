"""A real MinIO on loopback, and the two kinds of place for files as a test sees them."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import httpx2
import obstore
from obstore.store import S3Store

BUCKET = "agents"
USER, PASSWORD = "agentserve-tests", "not-a-real-secret"


class S3Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "data" / BUCKET).mkdir(parents=True)  # a folder there is a bucket
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        # With keys in the environment, no client looks for a metadata service.
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
        }

    def __enter__(self):
        program = shutil.which("minio")
        assert program, "minio is not installed; `scripts/test --all` brings it in"
        settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(self.folder)}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [program, "server", "--quiet", "--address", self.address, self.folder / "data"],
                env={"PATH": os.environ["PATH"], **settings},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(httpx2.TransportError):
                if httpx2.get(f"http://{self.address}/minio/health/cluster", trust_env=False).is_success:
                    return self
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "log"
            ).read_text()
            time.sleep(0.05)

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


class FolderPlace:
    def __init__(self, folder):
        self.folder, self.name, self.environment = Path(folder), str(folder), {}

    def ids(self):
        """Of the files that anything at all is left of."""
        return {path.name for path in self.folder.glob("blob_*")}


class S3Place:
    def __init__(self, server):
        prefix = uuid.uuid4().hex
        self.name, self.environment = f"s3://{BUCKET}/{prefix}", server.environment
        self._uploads = server.folder / "data/.minio.sys/multipart"
        self._store = S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=server.environment["AWS_ENDPOINT_URL"],
            access_key_id=USER,
            secret_access_key=PASSWORD,
            client_options={"allow_http": True},
        )

    def ids(self):
        assert not list(self._uploads.glob("*/*")), "a multipart upload was left open"
        return {found["path"].partition("/")[0] for found in obstore.list(self._store).collect()} - {"marks"}
