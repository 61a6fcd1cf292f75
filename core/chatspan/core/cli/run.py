"""`chatspan run`."""

import os
import threading
from pathlib import Path

import click

from chatspan.core.config.file import ConfigFile
from chatspan.core.gateway import Gateway
from chatspan.core.telemetry.logs import show_logs

from .options import config_option

_WAITING = """The input has ended while a turn waits for an approval. It stays in the store, with the lines after it.
Find it with `chatspan approvals list`, approve or deny it, and run this again with no input."""


@click.command()
@config_option
@click.option("--verbose", "-v", is_flag=True, help="Log details too, such as each refused message.")
@click.option("--raw-stream", is_flag=True, help="Write the model's raw stream events to raw-stream.jsonl.")
@click.option("--raw-stream-path", type=click.Path(dir_okay=False, path_type=Path), help="Write them to this file.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="CHATSPAN_LOG_FORMAT",
    help="Readable lines, or a JSON object on each.",
)
def run(source: ConfigFile, verbose: bool, raw_stream: bool, raw_stream_path: Path | None, log_format: str) -> None:
    """Run the gateway. With no account configured, it chats in this terminal."""
    show_logs(verbose=verbose, as_json=log_format == "json")
    raw_stream_path = raw_stream_path or (source.base_dir / "raw-stream.jsonl" if raw_stream else None)
    gateway = Gateway(config=source, raw_stream=raw_stream_path)
    gateway.run()
    # Once the input has ended, only an approval leaves a turn open.
    has_ended = all(each.state in ("finished", "failed") for each in gateway.runtime.accounts.values())
    if waits := has_ended and gateway.runtime.sessions.open > 0:
        click.echo(_WAITING, err=True)
    # Python waits at exit for every worker thread, and a plain tool that hangs has one.
    last_resort = threading.Timer(0.5, os._exit, [int(waits)])
    last_resort.daemon = True
    last_resort.start()
    raise SystemExit(int(waits))
