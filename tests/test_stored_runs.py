"""Runs stored by every released format version still evaluate, predict and resume."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.runs import read_json, read_rows

FOLDERS = ["format_1", "format_1_sharded", "format_2", "format_3"]


@pytest.fixture(params=FOLDERS)
def stored(request, tmp_path):
    source = Path(__file__).parent / "fixtures" / request.param
    return shutil.copytree(source, tmp_path / "stored")


def train(folder, *flags):
    return main(["train", "--config-file", str(folder / "config.yaml"), *flags])


def metrics(path):
    return read_json(path)["fashion_mnist_sample_test"]


def test_the_finished_run_evaluates_predicts_and_goes_on(stored, capsys):
    run = stored / "finished"
    assert train(run, "--eval-only") == 0
    expected = pytest.approx(metrics(run / "results.json"), rel=1e-3)
    assert metrics(run / "eval" / "results.json") == expected
    Image.new("L", (28, 28)).save(stored / "blank.png")
    assert main(["predict", str(run / "model_final.pth"), str(stored / "blank.png")]) == 0
    assert train(run, "--resume") == 0 and "already finished" in capsys.readouterr().out
    assert train(run, "--resume", "SOLVER.MAX_ITER", "14") == 0
    assert [row["iteration"] for row in read_rows(run)] == [3, 7, 11, 13]


def test_the_interrupted_checkpoint_predicts_and_exports(stored):
    checkpoint = str(stored / "interrupted" / "model_0000005.pth")
    Image.new("L", (28, 28)).save(stored / "blank.png")
    assert main(["predict", checkpoint, str(stored / "blank.png")]) == 0
    assert main(["export", checkpoint, "--output", str(stored / "w.safetensors")]) == 0
    exported = read_checkpoint(stored / "w.safetensors")
    torch.testing.assert_close(exported, dict(read_checkpoint(checkpoint)["ema"]), rtol=0, atol=0)


def test_the_interrupted_run_ends_like_the_finished_one(stored, command):
    """To rounding, because this machine is not the one that began it."""
    resumed, finished = stored / "interrupted", stored / "finished"
    if any(resumed.glob("*.shards")):
        config = resumed / "config.yaml"
        command("train", "--config-file", config, "--resume", "--num-procs", 2).wait()
    else:
        assert train(resumed, "--resume") == 0
    losses = [[row["loss"] for row in read_rows(run)] for run in (resumed, finished)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    ours, theirs = (read_checkpoint(run / "model_final.pth") for run in (resumed, finished))
    for part in ("model", "ema"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=1e-2, atol=1e-3)
