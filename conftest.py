"""Settings shared by the tests of the library and of the projects."""

import os
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, one core each
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # otherwise `load_dataset` calls a server
sys.path.insert(0, str(Path(__file__).parent))

from dev.gpu_check.checkout import use_checkout

use_checkout()

import pytest  # noqa: E402

from toolkit.utils import device  # noqa: E402

if os.environ.get("TEST_ON_STAND_IN"):  # the rehearsal of `make gpu-check`
    import toolkit.testing.stand_in  # noqa: F401


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, skip files without GPU tests: a GPU machine may lack what they import."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not device.accelerator():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
