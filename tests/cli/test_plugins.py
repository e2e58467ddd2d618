"""Installed plugins, and the commands for their authors."""

import sys

import pytest

from toolkit.cli import main
from toolkit.config import load_config
from toolkit.engine import load_task
from toolkit.utils import UserError

GOOD = '''
from torch import nn
from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY

@MODEL_REGISTRY.register(name="NAME_net")
def net(num_classes: int, gain: float = 2.0):
    """A net from elsewhere."""
    return nn.Linear(6, num_classes)

def add_config(cfg):
    cfg.EXTRA = CfgNode({"RATE": 0.5})
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a plugin out as pip would."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)

    def run(name, source=GOOD, recipe=""):
        info = site / f"{name}-1.dist-info"
        for folder in (info, site / f"{name}_package" / "configs"):
            folder.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            f"[toolkit.plugins]\n{name} = {name}_package\n"
            f"[toolkit.commands]\n{name} = {name}_package:main\n"
        )
        (site / f"{name}_package" / "__init__.py").write_text(source.replace("NAME", name))
        (site / f"{name}_package" / "configs" / "tiny.yaml").write_text(recipe)

    return run


def test_a_plugin_costs_nothing_until_it_is_named(install, toy_file, capsys):
    install("alpha")
    install("broken", "1 / 0")
    train = ["train", "--config-file", str(toy_file)]
    assert main(train) == 0 and "alpha_package" not in sys.modules
    assert main([*train, "MODEL", "alpha_net"]) == 2
    assert "Add alpha to PLUGINS" in capsys.readouterr().err
    assert main([*train, "PLUGINS", "broken"]) == 1
    assert "broken_package/__init__.py" in capsys.readouterr().err
    assert (
        main(
            [*train, "EXTRA.RATE", "1", "MODEL", "alpha_net", "PLUGINS", "alpha", "OUTPUT_DIR", "a"]
        )
        == 0
    )


def test_recipes_serve_as_bases_in_both_directions(install, tmp_path):
    install("beta", recipe="_BASE_: quickstart\nPLUGINS: beta\nEXTRA: {RATE: 3}")
    (tmp_path / "mine.py").write_text("")
    (tmp_path / "mine.yaml").write_text("_BASE_: beta/tiny\nPLUGINS: [mine.py, beta]")
    cfg = load_config("mine.yaml")
    assert ("beta", str(tmp_path / "mine.py")) == cfg.PLUGINS
    assert (cfg.EXTRA.RATE, cfg.MODEL.NAME) == (3.0, "convnet")
    assert load_config("Beta/tiny").OUTPUT_DIR.endswith("output/beta/tiny")


def test_list_shows_owners_and_survives_a_broken_plugin(install, capsys):
    install("gamma")
    install("faulty", "import not_installed_anywhere")
    assert main(["list", "models"]) == 0
    printed = capsys.readouterr()
    assert "gamma_net(gain=2.0)  [plugin gamma]\n      A net from elsewhere." in printed.out
    assert "[toolkit]" in printed.out and "faulty is broken" in printed.err
    assert main(["list", "recipes"]) == 0 and "gamma/tiny" in capsys.readouterr().out
    assert main(["list", "modles"]) == 2


def test_a_checkpoint_does_not_import_the_files_that_it_names(job, tmp_path):
    (tmp_path / "marks.py").write_text(
        f"open({str(tmp_path / 'imported')!r}, 'w').close()\n"
        "from toolkit.modeling import MODEL_REGISTRY\n"
        "convnet = MODEL_REGISTRY.get('convnet')\n"
        "MODEL_REGISTRY.register(lambda: convnet(10, 1, (28, 28)), name='marked')\n"
    )
    opts = [
        "PLUGINS",
        tmp_path / "marks.py",
        "MODEL",
        "marked",
        "SOLVER.MAX_ITER",
        1,
        "DATASETS.TEST",
        "[]",
    ]
    job("run", *opts, config="quickstart").wait()
    (tmp_path / "imported").unlink()

    with pytest.raises(UserError, match=r"--plugin .*marks.py"):
        load_task(tmp_path / "run" / "model_final.pth")
    assert not (tmp_path / "imported").exists()
    assert load_task(tmp_path / "run" / "model_final.pth", [str(tmp_path / "marks.py")]).model


@pytest.mark.parametrize("name", ["2fast", "class", "json", "torch", "knn", "a b", "occupied"])
def test_new_refuses_a_name_that_would_not_work(tmp_path, name):
    (tmp_path / "occupied").mkdir()
    (tmp_path / "occupied" / "notes.txt").write_text("mine")
    assert main(["new", str(tmp_path / name)]) == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["occupied", "notes.txt"]


def test_a_plugin_adds_a_command_but_cannot_replace_one(install, capsys):
    install("greet", "def main(argv):\n    print('hello', *argv)\n    return 3")
    install("list", "1 / 0")
    assert main(["--help"]) == 0 and "greet_package" not in sys.modules
    assert "greet" in capsys.readouterr().out
    assert main(["greet", "--to", "you"]) == 3 and capsys.readouterr().out == "hello --to you\n"
    assert main(["list", "recipes"]) == 0
    assert main(["gret"]) == 2 and "Did you mean greet?" in capsys.readouterr().err
