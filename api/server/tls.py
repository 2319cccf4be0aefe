"""The certificate that the router serves HTTPS with."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn

from router.errors import CannotStart

log = logging.getLogger(__name__)


class Certificate:
    """Owns the TLS context, and gives new connections the new certificate when its files change."""

    def __init__(self, cert: Path, key: Path) -> None:
        self._cert = cert
        self._key = key
        pem = self._read()
        self._contents: tuple[bytes, bytes] | None = pem
        self._current = self._load()
        self.pem = pem
        """The certificate chain and the key that are in use."""
        self.context = self._load()
        self.context.sni_callback = self._use_current

    def refresh(self) -> None:
        """Files that are half written or broken leave the last good certificate in use."""
        contents = None
        try:
            contents = self._read()
            if contents != self._contents:
                self._current = self._load()
                self.pem = contents
                log.info("Serving the new certificate in %s", self._cert)
        except CannotStart as error:
            if contents != self._contents:
                log.error("The last good certificate stays in use. %s", error)
        self._contents = contents

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current

    def _read(self) -> tuple[bytes, bytes]:
        cert = _read_pem("--tls-cert", self._cert, "CERTIFICATE")
        return cert, _read_pem("--tls-key", self._key, "PRIVATE KEY")

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self._cert, self._key, self._refuse_password)
        except OSError as error:
            reason = getattr(error, "reason", None) or ""
            if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
                raise CannotStart(
                    f"--tls-key {self._key} is not the key of the first certificate in "
                    f"--tls-cert {self._cert}."
                ) from None
            cause = reason.lower().replace("_", " ") or "one of them is damaged or cut short"
            raise CannotStart(
                f"--tls-cert {self._cert} and --tls-key {self._key} cannot be used: {cause}."
            ) from None
        return context

    def _refuse_password(self) -> NoReturn:
        """OpenSSL would otherwise wait for somebody to type it."""
        raise CannotStart(
            f"--tls-key {self._key} has a passphrase. Remove it with `openssl pkey -in FILE`."
        )


def load_certificate(cert: Path | None, key: Path | None) -> Certificate | None:
    if cert and key:
        return Certificate(cert, key)
    if cert or key:
        raise CannotStart("HTTPS needs both --tls-cert and --tls-key. They may name one file.")
    return None


def _read_pem(flag: str, path: Path, label: str) -> bytes:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise CannotStart(f"{flag} {path} cannot be read: {error.strerror}.") from None
    if f"{label}-----".encode() not in contents:
        raise CannotStart(
            f"{flag} {path} holds no {label.lower()}. "
            f"It must be PEM, saved as plain text, with a `BEGIN {label}` line."
        )
    return contents
