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
from toolkit.data import index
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


def test_eval_only_scores_no_other_split_as_if_it_were_the_runs(config, data):
    opts = "DATASETS.FOLDS", 4, "DATASETS.TEST", "[]"
    stop(cfg := config(data, *opts))
    own = DefaultTrainer.test(cfg)["held_out"]
    assert own["num_samples"] == 5 and "num_trained_on" not in own
    weights = "MODEL.WEIGHTS", f"{cfg.OUTPUT_DIR}/model_0000001.pth"
    other = DefaultTrainer.test(config(data, *opts, *weights, "DATASETS.FOLD", 1))
    assert other["held_out"]["num_trained_on"] == 5
    with pytest.raises(UserError, match="is split by other settings"):
        DefaultTrainer.test(config(data, *opts, "DATASETS.FOLD", 1))
    CHANGES["added"](data)
    with pytest.raises(UserError, match="has 21 samples in place of 20"):
        DefaultTrainer.test(cfg)


@pytest.mark.parametrize("change", [*CHANGES.values(), lambda at: noise(at / "train/a/2.bmp", 99)])
def test_changed_training_data_is_refused(config, data, change):
    stop(config(data))
    change(data)
    with pytest.raises(UserError, match=r"changed since this run began: DATASETS\.TRAIN has"):
        finish(config(data))


def test_another_training_folder_replaces_no_weights_but_may_be_a_branch(config, data, tmp_path):
    finish(cfg := config(data))
    final = tmp_path / "run/model_final.pth"
    before = final.read_bytes()
    for number in range(20):  # The names and the sizes are those of the first folder.
        noise(tmp_path / "other" / "ab"[number % 2] / f"{number}.bmp", 100 + number)
    longer = "DATASETS.TRAIN", tmp_path / "other", "SOLVER.MAX_ITER", 6
    with pytest.raises(UserError, match="has files with other contents"):
        finish(config(data, *longer))
    assert final.read_bytes() == before
    cfg = config(data, *longer, "OUTPUT_DIR", tmp_path / "branch", "DATASETS.TEST", data / "train")
    results = DefaultTrainer(cfg, resume_from=str(final)).train()
    assert results["train"]["num_trained_on"] == 20  # The parent run trained on them.


def test_changed_validation_data_is_refused_and_changed_test_data_is_scored(config, data):
    opts = "DATASETS.VAL", data / "test", "DATASETS.TEST", "[]"
    finish(config(data))
    stop(config(data, *opts, "OUTPUT_DIR", data / "validated"))
    noise(data / "test/a/new.bmp", 99)
    assert DefaultTrainer(config(data), resume=True).train()["test"]["num_samples"] == 5
    with pytest.raises(UserError, match="test has 5 samples in place of 4"):
        finish(config(data, *opts, "OUTPUT_DIR", data / "validated"))


def test_new_times_in_a_large_dataset_are_told_beside_the_results(config, data, monkeypatch):
    monkeypatch.setattr(index, "SMALL_FILE_COUNT", 1)
    stop(config(data))
    os.utime(data / "train/a/2.bmp", (0, 0))
    assert "files that were edited" in finish(config(data)).partition("Results of")[2]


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
def test_a_file_on_both_sides_is_counted_in_the_results(config, data, duplicate):
    clean = DefaultTrainer(config(data, "OUTPUT_DIR", data / "clean")).train()
    assert list(clean) == ["test"] and not any("trained" in name for name in clean["test"])
    duplicate(data / "train/a/0.bmp", data / "test/a/leak.bmp")
    results = DefaultTrainer(config(data)).train()
    assert (results["test"]["num_samples"], results["test"]["num_trained_on"]) == (5, 1)
    assert results["test/unseen"] == pytest.approx(clean["test"])
    shutil.rmtree(data / "train/b")
    assert DefaultTrainer.test(config(data)) == results


def test_a_group_on_both_sides_is_warned_of(config, data):
    (data / "train.csv").write_text(
        "id,label,group\n" + "".join(f"{'ab'[n % 2]}/{n},{n % 2},p{n}\n" for n in range(8))
    )
    (data / "test.csv").write_text("id,label,group\na/20,0,p3\nb/21,1,p9\n")
    cfg = config(data, "DATASETS.TRAIN", data / "train.csv", "DATASETS.TEST", data / "test.csv")
    assert "1 of its groups also have samples" in finish(cfg)
