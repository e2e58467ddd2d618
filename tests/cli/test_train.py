"""`toolkit train` as a user meets it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.cli import main

SCRIPT = Path(__file__).parents[2] / "tools" / "train_net.py"


@pytest.fixture
def cli(toy_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *argv, config=toy_file: main(["train", "--config-file", str(config), *argv])


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        ("MODEL.NAME resnett", "Did you mean resnet"),
        ("MODEL.ARGS.widht 3", "Did you mean width"),
        ("MODEL.ARGS.width wide", "expects a whole number"),
        ("SOLVER.OPTIMIZER sam SOLVER.AMP.ENABLED true SOLVER.AMP.DTYPE float16", "closure"),
        ("SOLVER.IMS_PER_BATCH 51", "only 50 samples"),
        ("SOLVER.ACCUMULATION_STEPS 13", "too few"),
        ("SOLVER.FREEZE bodyy", "Did you mean body"),
        ("SOLVER.FREEZE *", "nothing to train"),
        ("MODEL.CHECKPOINT_ACTIVATIONS Block", "no module of the model matches"),
        ("MODEL.WEIGHTS absent.pth", "no checkpoint file"),
        ("MODEL.DEVICE gpu", "expected auto, cpu, cuda"),
        ("DATASETS.TRAIN []", "DATASETS.TRAIN is empty"),
        ("DATASETS.TEST [] TEST.PATIENCE 2", "needs validation data"),
        ("TEST.BEST_METRIC acuracy", "Did you mean accuracy"),
        ("OUTPUT_DIR s3://bucket/run", "local or mounted"),
        ("OUTPUT_DIR /dev/null/run", "Cannot create"),
        ("--num-machines 2", "--dist-url"),
        ("--machine-rank 1", "--machine-rank"),
        ("--resume-from absent.pth", "no checkpoint file"),
    ],
)
def test_mistakes_exit_2_before_step_1(cli, capsys, opts, message):
    assert cli("LOG_PERIOD=1", *opts.split(" ")) == 2
    printed = capsys.readouterr()
    assert (
        message in printed.err and "Traceback" not in printed.err and "step 1/" not in printed.out
    )
    assert cli() == 0  # the mistake left nothing in the way


def test_the_life_of_a_run(cli, toy_file, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "output" / "toy"
    assert cli("solver.base_lr=0.01") == 0
    assert "step 12/12  loss" in capsys.readouterr().out
    log = (folder / "log.txt").read_text()
    for expected in (
        toy_file.read_text(),
        "BASE_LR: 0.01",
        "host:",
        "slurm job:",
        "PyTorch built with",
    ):
        assert expected in log
    assert "\x1b" not in log and "torch:" in (folder / "env.yaml").read_text()
    assert cli("solver.base_lr=0.01") == 2
    assert cli("solver.base_lr=0.01", "--resume") == 0
    assert "already finished" in capsys.readouterr().out and (folder / "log.txt").read_text() == log
    assert cli("SEED", "5", "--resume") == 2
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cli("--eval-only", config=folder / "config.yaml") == 0
    assert cli("OUTPUT_DIR", "again", config=folder / "config_min.yaml") == 0
    files = (folder / "results.json", folder / "eval" / "results.json", Path("again/results.json"))
    assert len({path.read_text() for path in files}) == 1


def test_debug_leaves_nothing_and_shows_tracebacks(cli, tmp_path, capsys):
    assert cli("--debug", "--num-procs", "2") == 0
    assert "step 5/5" in capsys.readouterr().out and not list(tmp_path.iterdir())
    assert cli("--debug", "MODEL.ARGS.widht", "1") == 2
    assert "Traceback" in capsys.readouterr().err
    assert cli("--debug", "--config-file", "quickstart", "SEDE", "1") == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.slow
def test_a_breakpoint_works_under_debug(toy_file, tmp_path):
    (tmp_path / "stops.py").write_text(
        "import toy\n"
        "@toy.DATASET_REGISTRY.register()\n"
        "class Stops(toy.Points):\n"
        "    def __getitem__(self, index):\n"
        "        breakpoint()\n"
        "        return super().__getitem__(index)\n"
    )
    argv = [
        "--config-file",
        toy_file,
        "--debug",
        "DATALOADER.NUM_WORKERS=2",
        "DATASETS.TRAIN=Stops",
    ]
    argv += ["PLUGINS", tmp_path / "stops.py"]
    typed = "p len(self) * 1000\n" + "c\n" * 100
    result = subprocess.run(
        [sys.executable, SCRIPT, *argv], input=typed, capture_output=True, text=True
    )
    assert result.returncode == 0 and "(Pdb) 50000" in result.stdout, result.stderr


@pytest.mark.slow
def test_the_quickstart_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, SCRIPT, "--config-file", "quickstart"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "110"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0, shown
    assert all(word in shown.decode() for word in ("━", "images/s", "ETA", "MACs", "accuracy"))
    results = json.loads((tmp_path / "output" / "quickstart" / "results.json").read_text())
    assert results["fashion_mnist_sample_test"]["accuracy"] >= 0.88
