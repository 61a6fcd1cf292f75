import ssl
import subprocess
import sys

import pytest

from chatspan.sdk import net
from chatspan.sdk.net import _trust
from support.proxy import proxy_to, tls_before

CA_NAME_HASH = "3387b84d"  # `openssl x509 -hash` of a certificate whose subject is CN=test CA


@pytest.mark.parametrize("with_truststore", [False, True])
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
async def test_a_private_ca_is_trusted_only_once_it_is_named(
    server, get, authority, environment, variable, with_truststore
):
    directory = authority.file.parent
    (directory / f"{CA_NAME_HASH}.0").write_bytes(authority.file.read_bytes())
    async with tls_before(server.url, authority.server) as url:
        with pytest.raises(net.Unreachable, match=r"certificate is not trusted.*SSL_CERT_FILE"):
            await get(url)
        if with_truststore:
            environment.setattr(_trust, "_SYSTEM_VERIFIES", True)
        environment.setenv(variable, str(authority.file if variable == "SSL_CERT_FILE" else directory))
        assert await get(url) == "hello"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_the_servers_name_is_checked_through_a_proxy(server, get, authority, environment, scheme):
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    async with tls_before(server.url, authority.server) as front, proxy_to(front, scheme) as proxy:
        with pytest.raises(net.Unreachable, match="certificate is not trusted"):
            await get("https://other.example.invalid/", proxy)
    assert not server.requests


async def test_the_store_is_read_once_and_only_for_tls(server, get, authority, environment, caplog):
    environment.setenv("SSL_CERT_FILE", str(authority.file.with_name("absent.pem")))
    await get(server.url)
    assert "SSL_CERT_FILE" not in caplog.text
    async with tls_before(server.url, authority.server) as url:
        for _ in range(2):
            with pytest.raises(net.Unreachable):
                await get(url)
    assert caplog.text.count("SSL_CERT_FILE: cannot use") == 1


def test_importing_the_package_loads_no_client_library():
    script = "import sys, chatspan.sdk.net; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "httpx", "truststore", "certifi"} & set(loaded)


async def test_a_system_without_cas_falls_back_to_certifi(server, get, authority, environment, tmp_path):
    nothing = str(tmp_path / "nothing")
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile=nothing, openssl_capath=nothing)
    environment.setattr(ssl, "get_default_verify_paths", lambda: paths)
    environment.setattr("certifi.where", lambda: str(authority.file))
    environment.setattr(_trust, "_SYSTEM_VERIFIES", False)
    environment.setenv("SSL_CERT_DIR", nothing)  # a value of its own, so that no earlier test's store is reused
    async with tls_before(server.url, authority.server) as url:
        assert await get(url) == "hello"
