"""Which certificate authorities (CAs) are trusted: the system's, and those in SSL_CERT_FILE and SSL_CERT_DIR."""

import logging
import os
import ssl
import sys
from functools import lru_cache
from pathlib import Path

log = logging.getLogger("chatspan.net")

# These systems keep their CAs where OpenSSL cannot see them all, so `truststore` asks the system to verify.
# Elsewhere that library only has OpenSSL read its files, and does so again for each connection, on the event loop.
_SYSTEM_VERIFIES = sys.platform in ("darwin", "win32")
_HASHED_NAMES = "????????.[0-9]"  # how OpenSSL names the certificates in a directory


def tls_context(*, alpn: str | None = None) -> ssl.SSLContext:
    """The shared context for a TLS client. Do not change it. `alpn` is a protocol to offer, such as "http/1.1".

    The first call reads the CAs, which is slow, so call it only for a connection that needs TLS.
    """
    return _load(os.environ.get("SSL_CERT_FILE", ""), os.environ.get("SSL_CERT_DIR", ""), alpn)


@lru_cache(maxsize=4)
def _load(ca_file: str, ca_directories: str, alpn: str | None) -> ssl.SSLContext:
    context = _system_context(ca_file)
    if ca_file:
        _add_file(context, ca_file, "SSL_CERT_FILE")
    for directory in filter(None, ca_directories.split(os.pathsep)):
        if _SYSTEM_VERIFIES:
            # OpenSSL reads a directory only while it verifies, and `truststore` sees only what has been read.
            for path in Path(directory).glob(_HASHED_NAMES):
                _add_file(context, str(path), "SSL_CERT_DIR")
        else:
            context.load_verify_locations(capath=directory)
    if alpn:
        context.set_alpn_protocols([alpn])
    return context


def _system_context(ca_file: str) -> ssl.SSLContext:
    """A context with the system's CAs. It leaves out `ca_file`, so that a large file is not read twice."""
    if _SYSTEM_VERIFIES:
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a company may hand out only its intermediate CA
    paths = ssl.get_default_verify_paths()
    has_directory = any(Path(paths.openssl_capath).glob(_HASHED_NAMES))
    if has_directory:
        context.load_verify_locations(capath=paths.openssl_capath)
    if os.path.isfile(paths.openssl_cafile):
        if os.path.realpath(paths.openssl_cafile) != os.path.realpath(ca_file):
            _add_file(context, paths.openssl_cafile, "The system's CA file")
    elif not has_directory:  # a slim container may have no CAs at all
        import certifi

        context.load_verify_locations(cafile=certifi.where())
    return context


def _add_file(context: ssl.SSLContext, path: str, source: str) -> None:
    try:
        context.load_verify_locations(cafile=path)
    except OSError as error:
        # Going on is safe, since it can only trust fewer servers.
        problem = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        log.warning("%s: cannot use %s: %s", source, path, problem)
