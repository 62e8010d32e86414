"""Runs the `panscan` command in this process, which saves its imports. `processes.py` runs it in one of its own."""

import io
import signal
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from pipeline.cli.app import main


def invoke(*arguments, cwd="."):
    sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with (
            chdir(cwd),
            patch.object(sys, "argv", ["panscan", *map(str, arguments)]),
            redirect_stdout(io.StringIO()) as stdout,
            redirect_stderr(io.StringIO()) as stderr,
            pytest.raises(SystemExit) as ended,
        ):
            main()
    finally:
        signal.signal(signal.SIGTERM, sigterm)
    return CompletedProcess(arguments, ended.value.code, stdout.getvalue(), stderr.getvalue())
