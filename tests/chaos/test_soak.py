import subprocess
import sys
from pathlib import Path

import pytest


def soak(*words):
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--procs", "2", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


def test_a_short_soak():
    assert soak("--kills", "8", "--kinds", "plain").startswith("8 of 8 stops")


@pytest.mark.slow
def test_a_soak_of_streams_closures_and_shards():
    kinds = ["stream", "lbfgs", "sam", "fsdp"]
    assert soak("--kills", "16", "--kinds", *kinds).startswith("16 of 16 stops")
