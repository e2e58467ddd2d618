"""Whether freed memory is kept, as resident memory shows."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCRIPT = """
import psutil
from toolkit.utils import allocator

def is_kept(mebibytes):
    before = psutil.Process().memory_info().rss
    len(b"x" * (mebibytes << 20))
    return psutil.Process().memory_info().rss - before > 32 << 20

with allocator.returning_large_blocks():
    pass
print(is_kept(64))
allocator.tune()
with allocator.returning_large_blocks():
    print(is_kept(64))
print(is_kept(64))
allocator.tune(keep_freed=False)
print(is_kept(128))
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "False False True False"), ({"MALLOC_ARENA_MAX": "2"}, "False False False False")],
)
def test_large_blocks_are_kept_only_where_that_was_asked_for(variables, expected):
    inherited = {key: value for key, value in os.environ.items() if "MALLOC_" not in key}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=inherited | variables)
    assert printed.decode().split() == expected.split()
