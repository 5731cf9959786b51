"""How the command behaves as a process: start-up, pipes and signals."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from shell import ok, refusal, run

SCHEDC = [sys.executable, "-m", "schedc"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "schedc", "--help"]
    result = subprocess.run(line, check=True, **PIPES)
    imported = {row.split("|")[-1].strip().split(".")[0] for row in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"jax", "z3", "scipy", "networkx", "matplotlib", "ml_dtypes"})


@pytest.mark.parametrize("command", ["compile", "verify", "run", "opt", "explain", "compare"])
def test_each_command_has_help(command):
    assert f"  {command} " in ok("--help").out
    assert ok(f"{command} -h").out.startswith(f"Usage: schedc {command}")
    assert ok(f"help {command}").out == ok(f"{command} -h").out


def test_version_no_command_and_a_misspelt_one():
    assert ok("--version").out == f"schedc {version('schedc')}\n"
    assert "Commands:" in run("").err
    assert "did you mean 'verify'" in refusal("verfy ring.sched")


def test_a_closed_pipe_changes_neither_files_nor_status(folder):
    reader, writer = os.pipe()
    os.close(reader)
    line = [*SCHEDC, "run", "ring.sched", "--trace", "-o", "y.npy"]
    result = subprocess.run(line, **PIPES | {"stdout": writer})
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "schedc: wrote y.npy\n")
    assert (folder / "y.npy").exists()


@pytest.mark.slow
def test_a_terminal_that_knows_only_ascii_gets_ascii():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*SCHEDC, "explain", "ring.sched"], env=environment, **PIPES)
    assert result.returncode == 0
    assert "4 us in 4 rounds" in result.stdout


# A key derivation stands in for a solver: it is one long call that no Python handler can enter.
def test_ctrl_c_ends_native_code_without_a_traceback():
    program = """
import hashlib, signal
from schedc import cli, verifier
signal.signal(signal.SIGINT, signal.default_int_handler)
def verify(*arguments):
    print(flush=True)
    hashlib.pbkdf2_hmac('md5', b'', b'', 2**31 - 1)
verifier.verify = verify
cli.main(["verify", "ring.sched"])
"""
    with subprocess.Popen([sys.executable, "-c", program], **PIPES) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
            assert process.stderr.read().strip() == ""
        finally:
            process.kill()


def test_a_program_that_calls_the_command_keeps_its_own_ctrl_c():
    before = signal.getsignal(signal.SIGINT)
    ok("--version")
    assert signal.getsignal(signal.SIGINT) is before


def test_a_command_imports_neither_the_others_nor_scipy_to_verify_a_ring():
    program = """
import atexit, sys
from schedc import cli
atexit.register(lambda: print(*sys.modules))
cli.main(["verify", "ring.sched"])
"""
    imported = subprocess.run([sys.executable, "-c", program], check=True, **PIPES).stdout.split()
    assert "schedc.cli.schedules" in imported
    assert {"schedc.cli.prices", "schedc.tpu", "scipy", "networkx", "jax"}.isdisjoint(imported)
