"""A certificate authority for development, kept in the state folder so that it is trusted only once."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentserve.core.problems import SetupError
from agentserve.security.tls import TlsFiles
from agentserve.storage.files import locked, write_private

_PEM = serialization.Encoding.PEM
_CA_DAYS = 3650
_SERVER_DAYS = 397  # the longest that browsers accept
_RENEW_DAYS = 30

Pair = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def development_tls(folder: Path, hosts: Iterable[str], client_ca: Path | None = None) -> TlsFiles:
    """A certificate for `hosts` and loopback, issued again only when it no longer fits."""
    names = {_general_name(host) for host in ("localhost", "127.0.0.1", "::1", *hosts)}
    authority_file, server_file, public_file = folder / "ca-key.pem", folder / "server.pem", folder / "ca.pem"
    try:
        with locked(folder):
            authority, server = _load(authority_file), _load(server_file)
            if authority is None:
                authority, server = _save(authority_file, _issue(None, set())), None
            published = authority[0].public_bytes(_PEM)
            if not public_file.exists() or public_file.read_bytes() != published:
                write_private(public_file, published, 0o644)
            if server is None or not names <= _names_of(server[0]):
                _save(server_file, _issue(authority, names))
    except OSError as error:
        raise SetupError(
            f"The development certificate cannot be kept in {folder} ({error.strerror}). "
            "Choose another --state-dir, or pass --tls-cert or --no-tls."
        ) from None
    return TlsFiles(server_file, server_file, client_ca, public_file)


def _general_name(host: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(host))
    return x509.DNSName(host if host.isascii() else host.encode("idna").decode())


def _names_of(certificate: x509.Certificate) -> set[x509.GeneralName]:
    return set(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _load(path: Path) -> Pair | None:
    """None for a file that is missing, damaged or about to expire."""
    try:
        content = path.read_bytes()
        certificate = x509.load_pem_x509_certificate(content)
        key = serialization.load_pem_private_key(content, None)
    except (FileNotFoundError, ValueError):
        return None
    fresh = certificate.not_valid_after_utc > datetime.now(UTC) + timedelta(days=_RENEW_DAYS)
    return (certificate, key) if fresh and isinstance(key, ec.EllipticCurvePrivateKey) else None


def _save(path: Path, pair: Pair) -> Pair:
    key = pair[1].private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_private(path, pair[0].public_bytes(_PEM) + key)
    return pair


def _issue(authority: Pair | None, names: set[x509.GeneralName]) -> Pair:
    """A server's certificate, or with no `authority` a new authority."""
    is_ca = authority is None
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    # Trust stores find an issuer by name, so two authorities must not share one.
    title = f"agentserve development CA {serial % 16**8:08x}" if is_ca else "agentserve development server"
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    start = datetime.now(UTC) - timedelta(days=1)
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), serial)
        .not_valid_before(start)
        .not_valid_after(start + timedelta(days=_CA_DAYS if is_ca else _SERVER_DAYS))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if not is_ca:
        builder = builder.add_extension(x509.SubjectAlternativeName(sorted(names, key=str)), critical=False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
        )
    return builder.sign(signer, hashes.SHA256()), key
