"""A mistyped core key is refused before torch is imported, and a plugin's key never is."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.config import get_cfg, load_config
from toolkit.config.early_check import check_early
from toolkit.config.merging import add_plugins
from toolkit.config.plugin_keys import names_used_by
from toolkit.config.recipes import all_recipes
from toolkit.config.section import to_plain
from toolkit.utils import UserError

ROOT = Path(__file__).parents[2]
PROJECTS = sorted(path.parent.name for path in ROOT.glob("projects/*/configs"))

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
    Path("no_keys.py").write_text("import torch")
    Path("own_keys.py").write_text("import torch\ndef add_config(cfg):\n    cfg.OWN = {'RATE': 1}")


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
        (f"train --config-file quickstart PLUGINS no_keys.py {TYPO}", HINT),
        (f"train --config-file quickstart PLUGINS own_keys.py OWN.RATE 2 {TYPO}", HINT),
        (f"train --config-file hsivi/smoke {TYPO}", HINT),
        ("train --config-file knn/smoke SOLVR.BASE_LR 1", "Did you mean SOLVER?"),
        (f"check --config-file quickstart {TYPO}", HINT),
        (f"preview --config-file detection/smoke {TYPO}", HINT),
        (f"submit --config-file language/smoke --dry-run {TYPO}", HINT),
        (f"sweep --config-file quickstart {TYPO},0.2", HINT),
        ("sweep --config-file typo.yaml SEED 0,1", HINT),
        ("sweep --config-file typo.sweep.yaml", "Did you mean SEED?"),
    ],
)
def test_a_mistake_is_refused_without_torch(words, message):
    assert message in refusal("toolkit/__main__.py", words)


def test_the_script_refuses_without_torch():
    assert HINT in refusal("tools/train_net.py", f"--config-file quickstart {TYPO}")


def test_every_recipe_passes():
    for path in all_recipes().values():
        check_early(path)


@pytest.mark.parametrize("project", PROJECTS)
def test_the_source_of_each_project_shows_all_that_it_changes(project):
    """If this fails with None, `add_config` has a form that `plugin_keys` does not understand."""
    cfg, defaults = get_cfg(), to_plain(get_cfg())
    add_plugins(cfg, [project])
    changed = {name for name, value in to_plain(cfg).items() if value != defaults.get(name)}
    names = names_used_by([project])
    assert names is not None and changed - {"PLUGINS"} <= names and "SOLVER" not in names


DEFINE = "SOLVER.define('BASE_LR' + str(2), 0.0, '')"
HELPER = f"def helper(node):\n    node.{DEFINE}\n"
NOTHING = "def add_config(cfg):\n    pass\n"


@pytest.mark.parametrize(
    "source",
    [
        f"def add_config(cfg):\n    cfg.{DEFINE}",
        f"def add_config(cfg):\n    other = cfg\n    other.{DEFINE}",
        f"def add_config(*args):\n    args[0].{DEFINE}",
        "def add_config(cfg):\n    cfg['SOL' + 'VER'].define('BASE_LR2', 0.0, '')",
        "def add_config(cfg):\n    cfg.get('SOLVER').define('BASE_LR2', 0.0, '')",
        "def add_config(cfg):\n    for name in 'EMA', 'SOLVER':\n"
        "        cfg[name].define('BASE_LR2', 0.0, '')",
        "def add_config(cfg):\n    cfg.SOLVER.set_new_allowed(True)",
        f"def add_config(cfg):\n    locals()['cfg'].{DEFINE}",
        f"{HELPER}def add_config(cfg):\n    helper(cfg)",
        f"{HELPER}def add_config(cfg):\n    helper(node=cfg)",
        f"{HELPER}def add_config(cfg):\n    for add in [print, helper]:\n        add(cfg)",
        f"{HELPER}add_config = helper",
        f"{HELPER}{NOTHING}if True:\n    add_config = helper",
        f"{HELPER}@(lambda function: helper)\n{NOTHING}",
        f"{HELPER}globals()['add_config'] = helper",
        "from key_library import add_config",
        "from key_library import *",
        "import key_library\ndef add_config(cfg):\n    key_library.add_config(cfg)",
    ],
)
def test_a_plugin_may_define_a_key_that_looks_like_a_typo(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("key_library.py").write_text(f"def add_config(cfg):\n    cfg.{DEFINE}")
    Path("looks_mistyped.py").write_text(source)
    overrides = ["PLUGINS", "looks_mistyped.py", "SOLVER.BASE_LR2", "0.5"]
    check_early("quickstart", overrides)
    assert load_config("quickstart", overrides).SOLVER.BASE_LR2 == 0.5


@pytest.mark.parametrize("key", ["KNNN.K", "KNN.KK", "PER_CLASS"])
def test_a_mistake_in_a_plugins_key_is_left_to_the_load_that_can_suggest_it(key):
    check_early("knn/smoke", [key, "3"])
    with pytest.raises(UserError, match="Did you mean K"):
        load_config("knn/smoke", [key, "3"])


@pytest.mark.parametrize("plugin", ["absent.py", "absent", "broken.py"])
def test_a_plugin_that_cannot_be_read_is_left_to_its_import(plugin):
    Path("broken.py").write_text("def add_config(")
    check_early("quickstart", ["PLUGINS", plugin, "MINE.RATE", "1"])
