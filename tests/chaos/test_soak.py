import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--kills", "8", "--procs", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 stops" in result.stdout.splitlines()[-1]
