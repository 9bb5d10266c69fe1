"""An authorisation server for tests. It signs with `cryptography` alone, not with the library under test."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

AUDIENCE = "agents"


def b64(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def bearer(token):
    return {"authorization": f"Bearer {token}"}


class SigningKey:
    def __init__(self, kid):
        self.kid = kid
        self._key = ec.generate_private_key(ec.SECP256R1())
        point = self._key.public_key().public_numbers()
        x, y = (b64(number.to_bytes(32)) for number in (point.x, point.y))
        self.jwk = {"kty": "EC", "crv": "P-256", "kid": kid, "x": x, "y": y}

    def sign(self, claims, **header):
        content = f"{b64({'alg': 'ES256', 'kid': self.kid} | header)}.{b64(claims)}"
        r, s = utils.decode_dss_signature(self._key.sign(content.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{content}.{b64(r.to_bytes(32) + s.to_bytes(32))}"


class Issuer:
    """`documents` maps a path to what a GET answers; `grant` answers the token endpoint."""

    def __init__(self, tls=None):
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.requests.append(self.path)
                found = issuer.documents.get(self.path)
                self.answer(*((404, {}) if found is None else (200, found)))

            def do_POST(self):
                form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
                issuer.grants.append(form | {"authorization": self.headers["authorization"]})
                self.answer(*issuer.grant(form))

            def answer(self, status, document):
                body = document if isinstance(document, bytes) else json.dumps(document).encode()
                self.send_response(500 if issuer.down else status)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.key = SigningKey("first")
        self.down = False
        self.requests, self.grants = [], []
        self.metadata = {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/jwks",
            "token_endpoint": f"{self.url}/token",
        }
        self.documents = {
            "/.well-known/oauth-authorization-server": self.metadata,
            "/jwks": {"keys": [self.key.jwk]},
        }
        self.settings = {"jwt_issuer": self.url, "jwt_audience": AUDIENCE}
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def rotate(self, kid):
        self.key = SigningKey(kid)
        self.documents["/jwks"] = {"keys": [self.key.jwk]}

    def claims(self, **changes):
        """A claim that is set to None is left out."""
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "alice", "scope": "read", "exp": time.time() + 600}
        return {name: value for name, value in (claims | changes).items() if value is not None}

    def token(self, **changes):
        return self.key.sign(self.claims(**changes))

    def meta(self, **changes):
        return bearer(self.token(**changes))

    def grant(self, form):
        token = self.token(sub="service", jti=str(len(self.grants)))
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": 600}
