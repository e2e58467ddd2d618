"""Settings shared by the tests of the library and of the projects."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, one core each

import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
