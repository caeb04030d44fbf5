"""What ``dask gang`` does before it reaches a scheduler."""

import pytest
from click.testing import CliRunner
from clusters import python

from dask_gang._cli import gang


def test_other_dask_commands_import_next_to_nothing():
    source = """
        import sys, dask.cli
        before = set(sys.modules)
        import dask_gang._cli
        print(*set(sys.modules) - before)
    """
    with python(source) as process:
        added = set(process.stdout.read().split())
    assert "dask_gang._cli" in added
    assert added <= {f"dask_gang{m}" for m in ("", "._cli", "._config", "._version")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("command", gang.commands)
def test_each_command_has_help(command):
    result = CliRunner().invoke(gang, [command, "--help"])
    assert result.exit_code == 0 and result.output.count("--timeout TIME") == 1
    assert ("--uses" in result.output) == (command == "run")


@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        (["status"], 2, "Give the scheduler's address"),
        (["status", "127.0.0.1"], 2, "not a scheduler's address"),
        (["status", "http://127.0.0.1:1"], 2, "not a scheduler's address"),
        (["status", "127.0.0.1:1", "--scheduler-file", "s.json"], 2, "not both"),
        (["status", "--scheduler-file", "missing.json"], 3, "cannot read the scheduler file"),
        (["status", "--scheduler-file", __file__], 2, "not a scheduler file"),
        (["status", "127.0.0.1:1", "--timeout", "soon"], 2, "--timeout must be"),
        (["status", "127.0.0.1:1", "--interval", "0"], 2, "--interval must be"),
        (["status", "tls://127.0.0.1:1"], 2, "needs --tls-ca-file"),
        (["status", "tcp://127.0.0.1:1", "--tls-cert", __file__], 2, "need a tls:// address"),
        (["status", "127.0.0.1:1", "--tls-ca-file", __file__, "--tls-cert", __file__], 2, "load"),
        (["release", "tcp://127.0.0.1:1"], 2, "one ID"),
        (["demo", "--tls-cert", __file__], 2, "Give the scheduler's address"),
    ],
)
def test_bad_usage(args, code, text, monkeypatch):
    monkeypatch.setattr("dask_gang._cli.commands.silence_dask", lambda: None)
    result = CliRunner().invoke(gang, args)
    assert result.exit_code == code and text in result.output
