from pathlib import Path

import pytest

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.testing import check_config

SMOKE = Path(__file__).parents[1] / "configs" / "smoke.yaml"


def test_it_learns(tmp_path):
    results = DefaultTrainer(load_config(SMOKE, ["OUTPUT_DIR", tmp_path])).train()
    assert results["fashion_mnist_sample_test"]["accuracy"] > 0.7


@pytest.mark.slow
def test_it_resumes_and_evaluates_exactly():
    check_config(SMOKE)
