"""The certificate authorities that the caller trusts: the system's, or those in SSL_CERT_FILE."""

import os
import re
import ssl
from functools import lru_cache
from pathlib import Path

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class TrustStore:
    """`more` is PEM to add to them. Both methods read files."""

    def __init__(self, more: bytes = b"") -> None:
        self._more = more
        self.is_customised = bool(more) or os.path.isfile(os.environ.get("SSL_CERT_FILE", ""))

    def bundle(self) -> bytes:
        paths = ssl.get_default_verify_paths()
        if path := paths.cafile or paths.capath:  # some builds of Python know only the folder
            return read_certificates(path) + self._more
        roots = self.verifier().get_ca_certs(binary_form=True)
        return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode() + self._more

    def verifier(self) -> ssl.SSLContext:
        paths = ssl.get_default_verify_paths()
        return _verifier(self._more, paths, paths.cafile and os.stat(paths.cafile).st_mtime_ns)


def read_certificates(path: str) -> bytes:
    """From a file, or from the files of a folder that OpenSSL would look at."""
    files = [Path(path)]
    if os.path.isdir(path):
        files = [each for each in sorted(Path(path).glob("*.[0-9]")) if os.access(each, os.R_OK)]
    return certificates_in(b"".join(map(Path.read_bytes, files)))


def certificates_in(pem: bytes) -> bytes:
    """Only those: such a file sometimes holds a private key as well."""
    return b"".join(each + b"\n" for each in _CERTIFICATE.findall(pem))


@lru_cache(maxsize=4)  # loading the system's takes tens of milliseconds
def _verifier(more: bytes, *_made_from: object) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if more:
        context.load_verify_locations(cadata=more.decode("ascii", "ignore"))
    context.set_alpn_protocols(["http/1.1"])
    return context
