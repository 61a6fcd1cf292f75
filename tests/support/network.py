"""A private certificate authority, and an environment in which a test can reach nothing but loopback."""

import asyncio
import ipaddress
import os
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

REMOTE = "api.example.invalid"
"""A name that is not loopback and can never exist. Only a test's own proxy is asked for it."""


class Authority:
    """`file` holds the CA's certificate. `server` is the context of a server for 127.0.0.1 and `REMOTE`."""

    def __init__(self, folder):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = folder / "ca.pem"
        self.file.write_bytes(self._sign("test CA", self._key, x509.BasicConstraints(ca=True, path_length=None)))

        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(REMOTE), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        private = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (folder / "server.pem").write_bytes(self._sign("test server", key, names) + private)
        self.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.load_cert_chain(folder / "server.pem")

    def _sign(self, name, key, extension):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=test CA"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=1),
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
async def environment(monkeypatch):
    """No proxy or CA variables, and no name is looked up, so that a wrong route fails without leaving the machine."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    loop = asyncio.get_running_loop()
    look_up = loop.getaddrinfo

    async def loopback_only(host, *arguments, **options):
        if host not in ("localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "not loopback")
        return await look_up(host, *arguments, **options)

    monkeypatch.setattr(loop, "getaddrinfo", loopback_only)
    return monkeypatch
