"""TLS credentials that follow their files."""

from __future__ import annotations

import grpc

from agentserve.core.values import saved
from agentserve.security.tls import Renewal, TlsFiles


def server_credentials(files: TlsFiles) -> grpc.ServerCredentials:
    """A renewal reaches the next handshake. Raises SetupError naming the file that is wrong."""

    def load() -> grpc.ServerCertificateConfiguration:
        files.server_context()  # gRPC would not say what is wrong
        paths = filter(None, (files.cert, files.key, files.client_ca))
        cert, key, *roots = (saved.read_pem(path.read_bytes()).encode() for path in paths)
        return grpc.ssl_server_certificate_configuration([(key, cert)], *roots)

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake, from a thread of its own."""
        return renewal.current if renewal.refresh() else None

    renewal = Renewal(files, load, "gRPC")
    # The type stubs do not know that None means "no change".
    return grpc.dynamic_ssl_server_credentials(renewal.current, renewed, files.client_ca is not None)  # type: ignore[arg-type]
