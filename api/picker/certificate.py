"""The certificate that the picker serves."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def grpc_credentials(given: Callable[[], tuple[bytes, bytes]] | None) -> grpc.ServerCredentials:
    """`given` returns the router's certificate and key, and is asked at each new connection."""
    if given is None:
        return grpc.ssl_server_credentials([_self_signed()])

    def current() -> grpc.ServerCertificateConfiguration:
        chain, key = given()
        return grpc.ssl_server_certificate_configuration([(key, chain)])

    return grpc.dynamic_ssl_server_credentials(current(), current)


def _self_signed() -> tuple[bytes, bytes]:
    """Returns a new key and its certificate, as PEM. Gateways do not verify a picker by default."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvrouter")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("kvrouter")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate.public_bytes(pem)
