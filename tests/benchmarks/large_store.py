"""How long each page and command takes on a store of a million messages.

    python tests/benchmarks/large_store.py [--messages N]

One real exchange is copied into 50,000 chats, all within the last day, which is the worst case for the charts. One
chat has a tenth of the messages, and one reply in a thousand is a dead letter. A gateway runs on the store. Commands
run in this process, each with a connection of its own, which leaves out Python's start and its imports.
"""

import argparse
import asyncio
import logging
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import aiohttp
from click.testing import CliRunner

from chatspan.core.cli import main as chatspan
from chatspan.sdk import Rejected
from chatspan.testing.harness import Harness

TOKEN = "a-token-for-this-benchmark"
LIMIT_MS = 300
RUNS = 5
SPAN_SECONDS = 23 * 3600

NUMBERED = """WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count),
    copies AS (SELECT n, :first + n * :step AS new, :now - 60 - :span * (1 - 1.0 * n / :count) AS at,
        iif(n % 10, n / 10 % :chats, 'busy') AS chat FROM numbers)"""
COPIES = (
    """INSERT INTO inbox (id, account_id, chat_id, event_id, message_id, session_key, state, holder, claims, outcome,
        trace, stored_at)
    SELECT new, 'test', chat, 'm' || n, 'm' || n, 'test:' || chat, 'done', '', 1, 'answered',
        CAST(replace(CAST(:inbox AS TEXT), :reply, new + 1) AS BLOB), at FROM copies""",
    """INSERT INTO outbox (id, account_id, chat_id, state, holder, claims, body, receipts, error, trace, stored_at)
    SELECT new + 1, 'test', chat, iif(n % 1000 = 1, 'dead', 'done'), '', 1, iif(n % 1000 = 1, :parcel, NULL),
        :receipts, iif(n % 1000 = 1, 'the bot was blocked', NULL), :outbox, at FROM copies""",
    """INSERT INTO history (id, session_key, session_id, messages, stored_at)
    SELECT new + 2, 'test:' || chat, :session_id, :messages, at FROM copies""",
    "INSERT OR IGNORE INTO sessions SELECT 'test:' || chat, :now, :record FROM copies",
)
EXCHANGE = """SELECT inbox.trace AS inbox, outbox.trace AS outbox, outbox.id AS reply, receipts, session_id, messages,
        record, (SELECT body FROM outbox WHERE state = 'dead') AS parcel
    FROM inbox, outbox, history, sessions WHERE inbox.chat_id = 'user' AND outbox.chat_id = 'user'
        AND history.session_key = 'test:user' AND sessions.session_key = 'test:user'"""


async def build(folder, count):
    """Returns the id of an event whose reply is a dead letter."""
    folder.mkdir()
    (folder / "chatspan.toml").write_text("")

    async def refuse(to, part):
        raise Rejected("the bot was blocked")

    async with Harness(store=folder / "chatspan.db", config={"plugins": {"harness": {"enabled": False}}}) as bot:
        await bot.say("What is the weather going to be like in the mountains this weekend?")
        bot.channel.send = refuse
        await bot.say("And next week?", "blocker")
    first = 1 << 50  # below the ids of the two exchanges above
    step = 1 << 12
    with closing(sqlite3.connect(folder / "chatspan.db")) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA cache_size = -200000")
        values = dict(db.execute(EXCHANGE).fetchone())
        values |= {"count": count, "chats": count // 20, "first": first, "step": step, "now": time.time()}
        values["span"] = SPAN_SECONDS
        for sql in COPIES:
            db.execute(f"{NUMBERED} {sql}", values)
    return first + step


def commands(event):
    return [
        "status",
        "why",
        "why --chat busy",
        "why --chat 1",
        "why --message m1",
        "why unknown",
        f"why {event}",
        "sessions list",
        "sessions show test:busy",
        "sessions export test:1",
        "outbox list",
        f"outbox show {event + 1}",
        "pairing list",
        "approvals list",
        "sessions reset test:2",
    ]


def command_ms(folder, command):
    env, began = {"CHATSPAN_CONFIG": str(folder / "chatspan.toml")}, time.perf_counter()
    result = CliRunner().invoke(chatspan, command, env=env)
    assert result.exit_code == 0, result.output
    return (time.perf_counter() - began) * 1000


async def page_ms(http, path):
    began = time.perf_counter()
    async with http.get(path) as response:
        assert response.status == 200, await response.text()
        await response.read()
    return (time.perf_counter() - began) * 1000


async def main(count):
    results = {}
    logging.disable()
    with tempfile.TemporaryDirectory() as temporary:
        large = Path(temporary, "bot")
        print(f"Building a store of {count:,} messages...", file=sys.stderr)
        event = await build(large, count)
        print(f"{(large / 'chatspan.db').stat().st_size / 1e6:,.0f} MB; the median of {RUNS} runs, in ms")

        admin = {"admin": {"token": TOKEN, "port": 0}}
        async with Harness(store=large / "chatspan.db", config=admin) as bot:
            jar = aiohttp.CookieJar(unsafe=True)
            async with aiohttp.ClientSession(bot.gateway.runtime.admin.url, cookie_jar=jar) as http:
                (await http.post("/sign-in", data={"token": TOKEN}, allow_redirects=False)).release()
                for path in (
                    *("", "?span=hour", "events", "events?target=busy", "events?target=unknown", f"trace?id={event}"),
                    *(
                        "sessions",
                        "sessions?after=test:3",
                        "session?key=test:busy",
                        "letters",
                        f"letter?id={event + 1}",
                    ),
                    *("approvals", "pairing", "cron", "plugins"),
                ):
                    runs = [await page_ms(http, f"/{path}") for _ in range(RUNS)]
                    results[path] = statistics.median(runs)
                    print(f"/{path:40} {results[path]:6.0f}   (the first run: {runs[0]:.0f})")

            for command in commands(event):
                runs = [await asyncio.to_thread(command_ms, large, command) for _ in range(RUNS)]
                results[command] = statistics.median(runs)
                print(f"chatspan {command:32} {results[command]:6.0f}   (the first run: {runs[0]:.0f})")
    slowest = max(results.values())
    print(f"The slowest takes {slowest:.0f} ms; the limit is {LIMIT_MS} ms.")
    return slowest > LIMIT_MS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=1_000_000)
    sys.exit(asyncio.run(main(parser.parse_args().messages)))
