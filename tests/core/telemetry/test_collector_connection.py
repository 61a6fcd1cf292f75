"""Spans reach the collector under the gateway's rules for proxies and certificates."""

import os
import socket
import ssl

import pytest

from chatspan.testing.harness import Harness
from support.collector import collector
from support.network import REMOTE, authority, environment
from support.proxy import proxy_to, tls_before

__all__ = ["authority", "environment"]


@pytest.fixture(autouse=True)
def variables(environment):
    """The exporter's thread looks names up without the event loop, so it is kept to loopback here."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "not loopback")
        return look_up(host, *arguments, **options)

    environment.setattr(socket, "getaddrinfo", loopback_only)
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.endswith("_CA_BUNDLE"):
            environment.delenv(name)
    environment.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.7")  # too short for a failed export to be retried
    return environment


async def chat(url, **telemetry):
    async with Harness(config={"telemetry": {"otlp_url": url, **telemetry}}) as bot:
        assert await bot.say("hello") == ["hello"]


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "OTEL_EXPORTER_OTLP_CERTIFICATE"])
async def test_a_private_ca_is_trusted_once_it_is_named(authority, variables, variable):
    async with collector() as (plain, spans, _), tls_before(plain, authority.server) as url:
        await chat(url)
        assert not spans
        variables.setenv(variable, str(authority.file))
        await chat(url)
    assert "event" in {span.name for span in spans}


async def test_a_client_certificate_is_shown_to_the_collector_alone(authority, variables, tmp_path):
    variables.setenv("SSL_CERT_FILE", str(authority.file))
    authority.server.load_verify_locations(authority.file)
    authority.server.verify_mode = ssl.CERT_REQUIRED
    async with collector() as (plain, spans, _), tls_before(plain, authority.server) as url:
        variables.setenv("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", str(tmp_path / "server.pem"))
        await chat(url)
        assert "event" in {span.name for span in spans}

        # Had the certificate been loaded into the shared context, this would get through as well.
        spans.clear()
        variables.delenv("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE")
        await chat(url)
    assert not spans


async def test_a_collector_on_loopback_is_reached_without_the_proxy(variables):
    greetings = []
    async with collector() as (url, spans, _), proxy_to(url, "http", greetings=greetings) as proxy:
        variables.setenv("HTTP_PROXY", proxy)
        await chat(url)
    assert spans and not greetings


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("proxy_scheme", ["http", "https", "socks4", "socks5"])
async def test_a_remote_collector_is_reached_through_the_proxy(authority, variables, scheme, proxy_scheme):
    greetings = []
    variables.setenv("SSL_CERT_FILE", str(authority.file))
    proxy_tls = authority.server if proxy_scheme == "https" else None
    async with (
        collector() as (plain, spans, _),
        tls_before(plain, authority.server) as secure,
        proxy_to(secure if scheme == "https" else plain, proxy_scheme, greetings=greetings, tls=proxy_tls) as proxy,
    ):
        variables.setenv("ALL_PROXY", proxy)
        await chat(f"{scheme}://{REMOTE}")
    assert spans and REMOTE.encode() in greetings[0]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_untrusted_https_proxy_is_sent_nothing(authority, variables, scheme):
    greetings = []
    async with collector() as (url, _, _), proxy_to(url, "https", greetings=greetings, tls=authority.server) as proxy:
        variables.setenv("ALL_PROXY", proxy)
        await chat(f"{scheme}://{REMOTE}")
    assert not greetings


async def test_a_malformed_proxy_variable_is_named_and_holds_up_no_reply(variables, caplog):
    variables.setenv("HTTPS_PROXY", "http://user:sesame42/x@127.0.0.1")
    await chat(f"https://{REMOTE}")
    assert "the variable HTTPS_PROXY should be a URL" in caplog.text and "sesame42" not in caplog.text


async def test_netrc_does_not_replace_the_configured_header(variables, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password other\n")
    variables.setenv("NETRC", str(tmp_path / "netrc"))
    async with collector() as (url, _, headers):
        await chat(url, otlp_headers={"Authorization": "Bearer a-secret-key"})
    assert headers[0]["Authorization"] == "Bearer a-secret-key"
