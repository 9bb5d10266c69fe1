"""The certificate that HTTP and gRPC share."""

from __future__ import annotations

import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from agentserve.core.problems import SetupError
from agentserve.core.system import open_files
from agentserve.storage.files import version_of

log = logging.getLogger("agentserve")

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None = None
    development_ca: Path | None = None  # what callers must trust, where we issued the certificate

    def server_context(self) -> ssl.SSLContext:
        """Raises SetupError naming the file that is wrong."""
        for flag, path in (
            ("--tls-cert", self.cert),
            ("--tls-key", self.key),
            ("--client-ca", self.client_ca),
        ):
            if path is not None:
                _check_pem(flag, path)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self.cert, self.key, password=self._refuse_password)
        except ssl.SSLError as error:
            mismatch = error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
            cause = "the key is not this certificate's" if mismatch else "one of them is damaged"
            raise SetupError(
                f"--tls-cert {self.cert} and --tls-key {self.key} cannot be used: {cause}."
            ) from None
        if self.client_ca is not None:
            try:
                context.load_verify_locations(self.client_ca)
            except ssl.SSLError:
                raise SetupError(f"--client-ca {self.client_ca} holds no readable certificate.") from None
            # gRPC can only demand a certificate or not look at one, and the two must agree.
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def renewing_context(self) -> ssl.SSLContext:
        """A context whose handshakes use the files as they are now."""
        renewal = Renewal(self, self.server_context, "HTTP")
        first = renewal.current

        def on_hello(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
            renewal.refresh()
            connection.context = renewal.current

        first.sni_callback = on_hello
        return first

    def _refuse_password(self) -> str:
        raise SetupError(f"--tls-key {self.key} is encrypted. Decrypt it with `openssl pkey`.")


class Renewal(Generic[T]):
    """What `load` makes of the files. Until changed files are whole and agree, the last good one stays."""

    def __init__(self, files: TlsFiles, load: Callable[[], T], listener: str) -> None:
        self._paths = [path for path in (files.cert, files.key, files.client_ca) if path is not None]
        self._load = load
        self._listener = listener
        self._seen = list(map(version_of, self._paths))
        self.current = load()

    def refresh(self) -> bool:
        """Whether `current` has changed."""
        if (versions := list(map(version_of, self._paths))) == self._seen:
            return False
        previous, self._seen = self._seen, versions
        try:
            with open_files.reserve.lent():
                self.current = self._load()
        except (SetupError, OSError) as error:
            if open_files.ran_out(error):
                open_files.report("reading the certificate")
                self._seen = previous  # so the next handshake tries again
                return False
            log.warning("%s keeps its previous certificate: %s", self._listener, error)
            return False
        return True


def _check_pem(flag: str, path: Path) -> None:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"{flag} {path} cannot be read ({error.strerror}).") from None
    wanted = "PRIVATE KEY" if flag == "--tls-key" else "CERTIFICATE"
    if f"{wanted}-----".encode() not in content:
        raise SetupError(
            f"{flag} {path} holds no PEM {wanted.lower()}. Convert it if it is DER, PKCS#12 or UTF-16 text."
        )
