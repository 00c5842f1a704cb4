"""Mutual TLS: each end shows a certificate, and accepts only those that the CA has signed."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import grpc

from stepring.errors import StepringError

VARIABLES = ("STEPRING_TLS_CERT", "STEPRING_TLS_KEY", "STEPRING_TLS_CA")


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
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_cert_chain(self.cert, self.key, password=self._refuse_password)
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                _refuse(f"{self.key} is not the key of {self.cert}")
            _refuse(f"{self.cert} must be a PEM certificate, and {self.key} its PEM key")
        try:
            context.load_verify_locations(self.ca)
        except ssl.SSLError:
            _refuse(f"{self.ca} must be a CA's PEM certificate")
        return contents

    def _refuse_password(self) -> NoReturn:
        _refuse(f"{self.key} is encrypted; write a plain copy with `openssl pkey`")


def _refuse(message: str) -> NoReturn:
    raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message)
