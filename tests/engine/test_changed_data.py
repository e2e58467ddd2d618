"""A run notices when its data changes, and no sample crosses a split."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.config import load_config
from toolkit.data import fingerprint as fingerprints
from toolkit.engine import DefaultTrainer, HookBase, Preempted, fit
from toolkit.utils import UserError


class Stop(HookBase):
    def after_step(self):
        if self.trainer.iter == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Stopping(DefaultTrainer):
    def build_hooks(self):
        return [Stop()]


def noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8), np.uint8)).save(path)


@pytest.fixture
def data(tmp_path):
    for number in range(24):
        split = "train" if number < 20 else "test"
        noise(tmp_path / "data" / split / "ab"[number % 2] / f"{number}.bmp", number)
    return tmp_path / "data"


@pytest.fixture
def config(tmp_path):
    def make(data, *opts):
        words = ["OUTPUT_DIR", tmp_path / "run", "DATASETS.TRAIN", data / "train"]
        words += ["DATASETS.TEST", data / "test", "SOLVER.MAX_ITER", 4, "SOLVER.IMS_PER_BATCH", 4]
        words += ["TENSORBOARD.ENABLED", False, "DATALOADER.NUM_WORKERS", 0, "TEST.EVAL_PERIOD", 0]
        return load_config("quickstart", [*words, "MODEL.ARGS.widths", "[4]", *opts])

    return make


def stop(cfg):
    with pytest.raises(Preempted):
        Stopping(cfg).train()


def finish(cfg):
    trainer = DefaultTrainer(cfg, resume=True)
    trainer.train()
    return (trainer.output_dir / "log.txt").read_text()


CHANGES = {
    "added": lambda data: noise(data / "train/a/new.bmp", 99),
    "removed": lambda data: (data / "train/a/0.bmp").unlink(),
    "renamed": lambda data: (data / "train/a/0.bmp").rename(data / "train/a/z.bmp"),
    "relabelled": lambda data: (data / "train/a/8.bmp").rename(data / "train/b/0.bmp"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("split", [("DATASETS.VAL_FRACTION", 0.2), ("DATASETS.FOLDS", 4)])
def test_a_change_that_would_draw_the_split_anew_is_refused(config, data, change, split):
    stop(config(data, *split))
    CHANGES[change](data)
    with pytest.raises(UserError, match=f"{split[0]} would now hold out other samples"):
        finish(config(data, *split))


def test_eval_only_scores_no_other_split_than_the_runs(config, data, caplog):
    opts = "DATASETS.FOLDS", 4, "DATASETS.TEST", "[]"
    stop(cfg := config(data, *opts))
    assert DefaultTrainer.test(cfg)["held_out"]["num_samples"] == 5
    weights = "MODEL.WEIGHTS", f"{cfg.OUTPUT_DIR}/model_0000001.pth"
    assert "held out" not in caplog.text
    DefaultTrainer.test(config(data, *opts, *weights, "DATASETS.FOLD", 1))
    assert "may include training samples" in caplog.text
    CHANGES["added"](data)
    with pytest.raises(UserError, match="not the data that was held out"):
        DefaultTrainer.test(cfg)


def test_a_file_that_moves_to_the_test_set_is_refused(config, data):
    stop(config(data))
    (data / "train/a/0.bmp").rename(data / "test/a/0.bmp")
    with pytest.raises(UserError, match="moved between training and evaluation"):
        finish(config(data))


@pytest.mark.parametrize(
    ("change", "small", "message"),
    [
        (CHANGES["renamed"], True, "TRAIN has other samples"),
        (lambda data: noise(data / "train/a/2.bmp", 99), True, "TRAIN has files with other"),
        (lambda data: noise(data / "test/a/new.bmp", 99), True, "test has 5 samples in place of 4"),
        (lambda data: os.utime(data / "train/a/2.bmp", (0, 0)), False, "files that were edited"),
    ],
)
def test_any_other_change_is_told_beside_the_results(
    config, data, change, small, message, monkeypatch
):
    monkeypatch.setattr(fingerprints, "SMALL_FILE_COUNT", 5000 if small else 1)
    stop(config(data))
    change(data)
    assert message in finish(config(data)).partition("Results of")[2]


def test_data_may_be_copied_to_another_place(config, data):
    stop(config(data, "DATASETS.FOLDS", 4))
    moved = shutil.copytree(data, data.parent / "scratch", copy_function=shutil.copy)
    shutil.rmtree(data)
    assert "WARNING" not in finish(config(moved, "DATASETS.FOLDS", 4)).partition("Results of")[2]


def test_reordered_tensors_are_refused_under_a_split(tmp_path):
    inputs, labels = torch.randn(2000, 2), torch.zeros(2000, dtype=torch.long)
    overrides = {"OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 4, "DATASETS.VAL_FRACTION": 0.1}
    options = {"overrides": overrides | {"TENSORBOARD.ENABLED": False}, "resume": True}
    with pytest.raises(Preempted):
        fit(nn.Linear(2, 2), TensorDataset(inputs, labels), hooks=[Stop()], **options)
    inputs[[1, 2]] = inputs[[2, 1]]
    with pytest.raises(UserError, match="would now hold out other samples"):
        fit(nn.Linear(2, 2), TensorDataset(inputs, labels), hooks=[Stop()], **options)


@pytest.mark.parametrize("duplicate", [os.symlink, shutil.copy])
def test_a_file_on_both_sides_is_warned_of(config, data, duplicate):
    duplicate(data / "train/a/0.bmp", data / "test/a/leak.bmp")
    assert "1 of its 5 files, such as" in finish(config(data)).partition("Results of")[2]


def test_a_group_on_both_sides_is_warned_of(config, data):
    (data / "train.csv").write_text(
        "id,label,group\n" + "".join(f"{'ab'[n % 2]}/{n},{n % 2},p{n}\n" for n in range(8))
    )
    (data / "test.csv").write_text("id,label,group\na/20,0,p3\nb/21,1,p9\n")
    cfg = config(data, "DATASETS.TRAIN", data / "train.csv", "DATASETS.TEST", data / "test.csv")
    assert "1 of its groups also have samples" in finish(cfg)
