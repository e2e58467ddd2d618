"""A mistake in a config that names no plugin is refused before torch is imported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.cli import main
from toolkit.config import load_config
from toolkit.config.loading import check_early

ROOT = Path(__file__).parents[2]

# Runs a script as Python would, and prints its exit status and whether it imported torch.
WATCH = """
import json, runpy, sys
sys.argv = sys.argv[1:]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as exit:
    print(json.dumps([exit.code, "torch" in sys.modules]))
"""
TYPO = "SOLVER.BASE_RL 0.1"
HINT = "There is no key SOLVER.BASE_RL. Did you mean BASE_LR?"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("typo.yaml").write_text("_BASE_: quickstart\nSOLVER: {BASE_RL: 0.1}")
    Path("derived.yaml").write_text("_BASE_: typo.yaml")
    Path("typo.sweep.yaml").write_text("CONFIG: quickstart\nCASES: [{SEED: 1}, {SEDE: 2}]")


def refusal(script, words):
    command = [sys.executable, "-c", WATCH, ROOT / script, *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(result.stdout) == [2, False], result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"train --config-file quickstart {TYPO}", HINT),
        (f"train --config-file quickstart --debug {TYPO}", HINT),
        (f"train --config-file quickstart --num-gpus 2 {TYPO}", HINT),
        ("train --config-file derived.yaml", f"typo.yaml: {HINT}"),
        ("train --config-file quickstrat", "Did you mean quickstart"),
        ("train --config-file quickstart SOLVER.BASE_LR fast", "expected a number"),
        ("train --config-file quickstart KNN.K 3", "Add knn to PLUGINS"),
        (f"check --config-file quickstart {TYPO}", HINT),
        (f"preview --config-file quickstart {TYPO}", HINT),
        (f"submit --config-file quickstart --dry-run {TYPO}", HINT),
        (f"sweep --config-file quickstart {TYPO},0.2", HINT),
        ("sweep --config-file typo.yaml SEED 0,1", HINT),
        ("sweep --config-file typo.sweep.yaml", "Did you mean SEED?"),
    ],
)
def test_a_mistake_is_refused_without_torch(words, message):
    assert message in refusal("toolkit/__main__.py", words)


def test_the_script_refuses_without_torch():
    assert HINT in refusal("tools/train_net.py", f"--config-file quickstart {TYPO}")


def test_a_plugin_is_not_imported_early_and_may_define_a_key_that_looks_like_a_typo():
    Path("looks_mistyped.py").write_text(
        "open('imported', 'w').close()\n"
        "def add_config(cfg):\n    cfg.SOLVER.define('BASE_LR2', 0.0, '')"
    )
    overrides = ["PLUGINS", "looks_mistyped.py", "SOLVER.BASE_LR2", "0.5"]
    check_early("quickstart", overrides)
    assert not Path("imported").exists()
    assert load_config("quickstart", overrides).SOLVER.BASE_LR2 == 0.5


@pytest.mark.parametrize("command", ["train", "check", "preview", "submit"])
@pytest.mark.parametrize(
    ("key", "hint"), [("KNNN.K", "Did you mean KNN"), ("SOLVER.BASE_RL", "Did you mean BASE_LR")]
)
def test_a_mistake_beside_a_plugin_is_refused_after_its_import(command, key, hint, capsys):
    assert main([command, "--config-file", "knn/smoke", key, "3"]) == 2
    assert hint in capsys.readouterr().err
