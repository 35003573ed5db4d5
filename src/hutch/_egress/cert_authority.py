"""A certificate authority for one sandbox. Its key exists only in this process's memory."""

import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hutch._model.hosts import as_address

_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = timedelta(days=1)
_LIFETIME = timedelta(days=365)
_CONTEXT_CACHE_SIZE = 32


class CertificateAuthority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"hutch sandbox {os.urandom(6).hex()}")
        self.context_for = lru_cache(_CONTEXT_CACHE_SIZE)(self._context_for)
        signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        self.certificate = self._sign(
            self._builder(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
        )

    def _context_for(self, host: str) -> ssl.SSLContext:
        """A server context that impersonates `host` to this sandbox."""
        key = ec.generate_private_key(ec.SECP256R1())
        address = as_address(host)
        names = [x509.IPAddress(address) if address else x509.DNSName(host)]
        certificate = self._sign(
            self._builder(_name("hutch proxy"), key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )
        # `ssl` loads keys only from files, and the temp folder may be mounted in a sandbox.
        password = os.urandom(32).hex().encode()
        encryption = serialization.BestAvailableEncryption(password)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.TemporaryDirectory(prefix="hutch-tls-") as folder:
            with open(path := os.path.join(folder, "server.pem"), "wb") as file:
                file.write(certificate)
                file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
            context.load_cert_chain(path, password=password)
        context.set_alpn_protocols(["http/1.1"])
        return context

    def _builder(self, name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now, public = datetime.now(UTC), key.public_key()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(self._name)
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
