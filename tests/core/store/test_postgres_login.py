"""URLs that work with psql, and PgBouncer."""

import asyncio
import os
import socket
import subprocess
from contextlib import suppress

import pytest

from chatspan.sdk import SettingsError
from chatspan.testing.harness import Harness
from support.postgres import PASSWORD, eventually, postgres, sql
from support.programs import require

PGBOUNCER = """
[databases]
postgres = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
pool_mode = session
auth_type = scram-sha-256
auth_file = users.txt
client_tls_sslmode = allow
client_tls_key_file = key.pem
client_tls_cert_file = cert.pem
"""


async def echo(turn):
    return turn.prompt


async def answers(url):
    async with Harness(agent=echo, store=url) as bot:
        return await bot.say("hi") == ["hi"]


@pytest.fixture
async def pooled(server, tmp_path):
    """The store's URL through PgBouncer, which also offers TLS with the self-signed `cert.pem`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = [require("openssl"), *request.split(), *names.split()]
    await asyncio.to_thread(subprocess.run, openssl, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "users.txt").write_text(f'"chatspan" "{PASSWORD}"\n')
    (tmp_path / "pgbouncer.ini").write_text(PGBOUNCER.format(port=port, server_port=postgres().port))
    user = ["-u", "postgres"] if os.geteuid() == 0 else []  # it refuses to run as root
    process = await asyncio.create_subprocess_exec(require("pgbouncer"), "-q", *user, "pgbouncer.ini", cwd=tmp_path)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        await eventually(listens)
        yield server.location.replace(f":{postgres().port}/", f":{port}/")
    finally:
        process.kill()
        await process.wait()


async def test_it_works_through_pgbouncer_also_after_a_restart_and_a_lost_connection(server, pooled):
    assert await answers(pooled)
    async with Harness(agent=echo, store=pooled) as bot:
        assert await bot.say("one") == ["one"]
        ours = (
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN nodes ON application_name = 'chatspan ' || id"
        )
        assert await sql(server.location, ours) == [(True,)]
        assert await bot.say("two") == ["two"]
    assert await server.sql("SELECT count(*) FROM inbox") == [(3,)]


@pytest.mark.parametrize(
    "parameters",
    [
        "channel_binding=prefer&connect_timeout=10",
        "channel_binding=disable&connect_timeout=0&gssencmode=disable&keepalives=1&keepalives_idle=30&sslsni=1"
        "&fallback_application_name=x&options=-c%20work_mem%3D8MB",
    ],
)
async def test_libpqs_parameters_are_understood(server, parameters):
    assert await answers(f"{server.location}&{parameters}")


async def test_connect_timeout_ends_the_wait_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SettingsError, match="does not answer"):
        async with asyncio.timeout(4):  # sooner than the default would
            await answers(f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=1")


async def test_required_channel_binding_admits_only_a_verified_server(server, pooled, tmp_path):
    assert await answers(f"{pooled}&sslmode=require&channel_binding=require&sslrootcert={tmp_path / 'cert.pem'}")
    with pytest.raises(SettingsError, match="sslrootcert=FILE"):
        await answers(f"{pooled}&sslmode=require&channel_binding=require")
    with pytest.raises(SettingsError, match="rejected SSL"):
        await answers(f"{server.location}&channel_binding=require")


@pytest.mark.parametrize("demand", ["gssencmode=require", "require_auth=scram-sha-256", "requirepeer=postgres"])
async def test_a_demand_that_cannot_be_met_is_refused_by_name(server, demand):
    with pytest.raises(SettingsError, match=f"cannot enforce `{demand.partition('=')[0]}`"):
        await answers(f"{server.location}&{demand}")


async def test_a_demand_in_the_environment_counts_too(server, monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(SettingsError, match="rejected SSL"):
        await answers(server.location)
