"""TLS credentials that follow their files."""

from __future__ import annotations

import codecs
import contextlib
import logging

import grpc

from agentserve.core.problems import SetupError
from agentserve.security.tls import TlsFiles

log = logging.getLogger("agentserve")


class Certificates:
    """A renewal reaches the next handshake. Until its files are whole and agree, the old ones serve."""

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._paths = [path for path in (files.cert, files.key, files.client_ca) if path is not None]
        self._seen: list[tuple[int, ...]] = []

    def credentials(self) -> grpc.ServerCredentials:
        """Raises SetupError naming the file that is wrong."""
        self._seen = self._stamps()
        certified = self._files.client_ca is not None
        # The type stubs do not know that None means "no change".
        return grpc.dynamic_ssl_server_credentials(self._load(), self._renewal, certified)  # type: ignore[arg-type]

    def _renewal(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, from a thread of its own."""
        if (stamps := self._stamps()) == self._seen:
            return None
        self._seen = stamps
        try:
            return self._load()
        except (SetupError, OSError) as error:
            log.warning("gRPC keeps its previous certificate: %s", error)
            return None

    def _load(self) -> grpc.ServerCertificateConfiguration:
        self._files.server_context()  # gRPC would not say what is wrong
        cert, key, *roots = (path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in self._paths)
        return grpc.ssl_server_certificate_configuration([(key, cert)], *roots)

    def _stamps(self) -> list[tuple[int, ...]]:
        stamps: list[tuple[int, ...]] = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                stat = path.stat()
                stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return stamps
