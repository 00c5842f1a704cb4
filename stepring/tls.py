"""Mutual TLS: each end shows a certificate, and accepts only those that the CA has signed."""

import os
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import grpc

from stepring.errors import StepringError

VARIABLES = ("STEPRING_TLS_CERT", "STEPRING_TLS_KEY", "STEPRING_TLS_CA")
NOT_YET_VALID, EXPIRED = 9, 10  # OpenSSL's codes


@dataclass(frozen=True)
class Tls:
    """The paths of three PEM files: a certificate, its key, and the CA that peers must be from."""

    cert: str | Path
    key: str | Path
    ca: str | Path

    @classmethod
    def from_environ(cls) -> Self | None:
        """From STEPRING_TLS_CERT, STEPRING_TLS_KEY and STEPRING_TLS_CA; None if none is set."""
        return cls.from_paths(*map(os.environ.get, VARIABLES))

    @classmethod
    def from_paths(cls, cert: str | None, key: str | None, ca: str | None) -> Self | None:
        """None if none is given."""
        if cert and key and ca:
            return cls(cert, key, ca)
        if cert or key or ca:
            given = {"tls_cert": cert, "tls_key": key, "tls_ca": ca}
            missing = " and ".join(name for name, path in given.items() if not path)
            _refuse(f"mutual TLS needs a certificate, a key and a CA; set {missing} too")
        return None

    def client_credentials(self) -> grpc.ChannelCredentials:
        cert, key, ca = self._read()
        return grpc.ssl_channel_credentials(ca, key, cert)

    def server_credentials(self) -> grpc.ServerCredentials:
        cert, key, ca = self._read()
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)

    def _read(self) -> list[bytes]:
        """gRPC takes any bytes, and later fails without a reason. So OpenSSL tries them first."""
        try:
            contents = [Path(path).read_bytes() for path in (self.cert, self.key, self.ca)]
        except OSError as error:
            _refuse(f"cannot read {error.filename}: {error.strerror}")
        server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            server_context.load_cert_chain(self.cert, self.key, password=self._refuse_password)
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                _refuse(f"{self.key} is not the key of {self.cert}")
            _refuse(f"{self.cert} must be a PEM certificate, and {self.key} its PEM key")
        try:
            client_context.load_verify_locations(self.ca)
        except ssl.SSLError:
            _refuse(f"{self.ca} must be a CA's PEM certificate")
        try:
            _handshake(server_context, client_context)
        except ssl.SSLCertVerificationError as error:
            # Only these: peers may well trust another CA than this end does.
            if error.verify_code in (NOT_YET_VALID, EXPIRED):
                _refuse(f"{self.cert} or its CA is out of date: {error.verify_message}")
        return contents

    def _refuse_password(self) -> NoReturn:
        _refuse(f"{self.key} is encrypted; write a plain copy with `openssl pkey`")


def _handshake(server_context: ssl.SSLContext, client_context: ssl.SSLContext) -> None:
    """In memory, as far as the verification of the certificate."""
    client_context.check_hostname = False
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = (
        client_context.wrap_bio(back, there),
        server_context.wrap_bio(there, back, server_side=True),
    )
    for end in (client, server, client):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _refuse(message: str) -> NoReturn:
    raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message)
