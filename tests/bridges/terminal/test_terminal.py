import os
import pty
import signal
import subprocess
import sys

import pytest

from support.gateway import chatspan, clean_environment, write_config

RUN = [sys.executable, "-m", "chatspan", "run"]
AGENT = """
async def agent(turn):
    if turn.prompt == "escape":
        return "\\x1b[2Jwiped\\x9b0m\\x07"
    if len(turn.prompt) > 100:
        return f"{len(turn.prompt):,} characters"
    return f"{len(turn.messages)} {turn.ctx.is_owner} {turn.prompt}"
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    write_config(tmp_path, agents={"default": {"entry": "mine.py:agent"}})
    return tmp_path


def start(folder, stdin):
    pipe = subprocess.PIPE
    return subprocess.Popen(RUN, cwd=folder, env=clean_environment(), stdin=stdin, stdout=pipe, stderr=pipe)


async def test_piped_lines_are_answered_in_turn_and_again_in_the_next_run(folder):
    assert (await chatspan(folder, "run", stdin="one\n\ntwo"))[:2] == (0, "0 True one\n2 True two\n")
    assert (await chatspan(folder, "run", stdin="one\n"))[:2] == (0, "4 True one\n")


async def test_escapes_are_shown_as_text_and_an_endless_line_is_left_out(folder):
    code, out, err = await chatspan(folder, "run", stdin="x" * 2_500_000 + "\nescape\n")
    assert (code, out) == (0, "\\x1b[2Jwiped\\x9b0m\\x07\n")
    assert "was left out" in err


async def test_a_line_of_the_greatest_length_is_answered(folder):
    lines = "x" * 1_000_001 + "\n" + "x" * 1_000_000 + "\n"
    assert (await chatspan(folder, "run", stdin=lines))[:2] == (0, "1,000,000 characters\n")


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(folder):
    (folder / "lines.txt").write_bytes("\ufeffnaïve\r\ntwo\r\n".encode())
    with (folder / "lines.txt").open() as lines, start(folder, lines) as process:
        assert process.communicate()[0].decode() == "0 True naïve\n2 True two\n"


@pytest.mark.parametrize("redirect", ["</dev/null", "<&-"])
def test_no_input_ends_the_run(folder, redirect):
    shell = ["sh", "-c", f'"$@" {redirect}', "sh", *RUN]
    assert subprocess.check_output(shell, cwd=folder, env=clean_environment()) == b""


def test_lines_are_not_answered_once_nobody_reads(folder):
    with start(folder, subprocess.PIPE) as process:
        process.stdout.close()
        _, err = process.communicate(b"line\n" * 50)
    assert err.count(b"dead letter") == 1


def test_a_closed_output_ends_the_run(folder):
    shell = ["sh", "-c", '"$@" >&-', "sh", *RUN]
    ran = subprocess.run(
        shell, cwd=folder, env=clean_environment(), input=b"line\n" * 5, capture_output=True, timeout=20
    )
    assert ran.stderr.count(b"dead letter") == 1 and b"Traceback" not in ran.stderr


@pytest.mark.parametrize("ending", ["end of input", "interrupt"])
def test_a_typed_chat_answers_and_lets_the_process_exit(folder, ending):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin, start(folder, stdin) as process:
        keys.write(b"hello\n")
        assert process.stdout.readline() == b"0 True hello\n"
        if ending == "interrupt":
            os.kill(process.pid, signal.SIGINT)
        else:
            keys.write(b"\x04")
        out, err = process.communicate()
    assert (process.returncode, out) == (0, b"")
    assert b"Traceback" not in err and b"Fatal" not in err
