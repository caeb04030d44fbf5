"""The tutorial, typed into two real terminals as its reader would.

A ``py`` block is saved under the name in its first line. In a ``console`` block, each line after a
command has to appear in its output, in order, and ``^C`` presses Ctrl-C. In such a line ``...``
stands for anything, and a word with several digits, such as an id or a time, for any word.
"""

import configparser
import os
import re
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import urlopen

import pexpect
import psutil
import pytest
from clusters import TESTS, until
from distributed import Client
from distributed.utils import open_port

import dask_gang

TUTORIAL = (TESTS.parent / "docs" / "tutorial.md").read_text()
PROMPT = r"<exit (\d+)>"


def pattern(line):
    def of_word(word):
        if len(re.findall(r"\d", word)) > 1:
            return r"\S+"
        return ".*?".join(map(re.escape, word.split("...")))

    return r"\s+".join(map(of_word, line.split()))


class Terminal:
    def __init__(self, folder):
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": TESTS.parent}
        env = {name: f"{path}{os.pathsep}{os.getenv(name, path)}" for name, path in paths.items()}
        self.shell = pexpect.spawn(
            "bash --norc --noediting",
            cwd=folder,
            env={**os.environ, **env, "PS1": "<exit $?>", "TERM": "dumb", "HISTFILE": ""},
            dimensions=(50, 200),
            echo=False,
            encoding="utf-8",
            timeout=180,
            # If the tests run as a shell's background job, they have inherited an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.shell.logfile = sys.stdout  # Pytest shows the session if the test fails.
        self.shell.expect(PROMPT)

    def type(self, command, shown):
        self.shell.sendline(command)
        if is_background := command.endswith("&"):
            self.shell.expect(PROMPT)
        for line in shown:
            if line == "^C":
                until(lambda: os.tcgetpgrp(self.shell.child_fd) != self.shell.pid)
                self.shell.sendintr()
            else:
                assert self.shell.expect([pattern(line), PROMPT]) == 0, f"{command}: no {line!r}"
        if not is_background:
            self.shell.expect(PROMPT)
            fails = any(line == "^C" or " has failed" in line for line in shown)
            assert (self.shell.match[1] != "0") == fails, command

    def close(self):
        for process in psutil.Process(self.shell.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.shell.close(force=True)


def test_the_tutorial_installs_extras_that_exist():
    setup = configparser.ConfigParser()
    setup.read(TESTS.parent / "setup.cfg")
    extras = re.search(r'pip install "\.\[(.*)\]"', TUTORIAL)[1].split(",")
    assert set(extras) <= set(setup["options.extras_require"])


@pytest.mark.timeout(900)
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    port, page_port = open_port("127.0.0.1"), open_port("127.0.0.1")
    text = TUTORIAL.replace("8786", str(port)).replace("8787", str(page_port))
    (_, start), *blocks = re.findall(r"^```(py|console)\n(.*?)^```$", text, re.M | re.S)
    # The workers run elsewhere, so they get the reader's project only if it is sent to them.
    theirs, readers = tmp_path / "cluster", tmp_path / "reader"

    with ExitStack() as stack:
        terminals = []
        for folder in (theirs, readers):
            folder.mkdir()
            terminals.append(Terminal(folder))
            stack.callback(terminals[-1].close)
        # Nobody reads the first terminal, where the cluster's logs would fill the buffer.
        terminals[0].shell.sendline("exec &> cluster.log")
        for command in start.splitlines():
            terminals[0].shell.sendline(command.removeprefix("$ "))
        client = stack.enter_context(Client(f"tcp://127.0.0.1:{port}", timeout=120))
        client.wait_for_workers(4, timeout=120)

        for kind, block in blocks:
            if kind == "py":
                file = readers / re.match(r"# (\S+)\n", block)[1]
                file.parent.mkdir(exist_ok=True)
                file.write_text(block)
                continue
            for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, *shown = filter(None, step.splitlines())
                terminals[1].type(command, shown)
                if command == "fg":  # A reader does not type within the second that this takes.
                    until(lambda: not dask_gang.status().holders)

        assert (readers / "sums.ckpt").stat().st_size
        failed, resumed = dask_gang.jobs()
        assert (failed.state, resumed.state) == ("failed", "cancelled")
        lost, second = resumed.attempts
        assert "WorkerLostError" in lost.reason and len(second.workers) == 2
        epochs = [report["epoch"] for report in resumed.reports]
        assert epochs == list(range(len(epochs)))
        assert resumed.logs().count("starting epoch 0\n") == 1  # The second attempt resumed.
        (page,) = set(re.findall(r"http://127[^\s>`]+", text))
        for job, fact in ((failed, "shapes cannot be multiplied"), (resumed, "WorkerLostError")):
            with urlopen(f"{page}?id={job.id}") as response:
                assert fact in response.read().decode()
