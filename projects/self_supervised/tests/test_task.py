"""The four methods, from config to fine-tuning."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.config import load_config
from toolkit.data import build_dataset, select
from toolkit.engine import DefaultPredictor, DefaultTrainer, HookBase, Preempted, load_task
from toolkit.testing import check_config, run_difference
from toolkit.utils import UserError
from toolkit_self_supervised.methods import simclr

SMOKE, TEST = "self_supervised/smoke", "fashion_mnist_sample_test"
METHODS = ["simclr", "moco", "byol", "dino"]
QUICK = {"SOLVER.MAX_ITER": 4, "SOLVER.IMS_PER_BATCH": 15, "LOG_PERIOD": 1}
QUICK |= {"TENSORBOARD.ENABLED": False, "DATALOADER.NUM_WORKERS": 0, "DATASETS.TEST": []}


def words(settings):
    return [word for pair in settings.items() for word in pair]


def config(folder, settings=None):
    return load_config(SMOKE, words(QUICK | {"OUTPUT_DIR": folder} | (settings or {})))


def train(folder, settings=None):
    return DefaultTrainer(config(folder, settings)).train()


@pytest.fixture(scope="module")
def garments():
    return build_dataset(load_config(SMOKE), TEST)


@pytest.fixture(scope="module")
def photos(garments, tmp_path_factory):
    """`flat` has the images of `sorted` in the same order, without labels. `other` has 60 more."""
    root = tmp_path_factory.mktemp("photos")
    for index in range(120):
        image, label = garments[index]
        names = [f"other/{label % 3}/{index}.png"]
        if index < 60:
            names = [f"sorted/{label % 3}/{index:02}.png", f"flat/{label % 3}_{index:02}.png"]
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(root / name)
    return root


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    return folder, DefaultTrainer(load_config(SMOKE, ["OUTPUT_DIR", folder])).train()[TEST]


@torch.no_grad()
def features_of(task, dataset):
    images = torch.stack([task.preprocess(dataset[i][0]) for i in range(len(dataset))])
    return task.model(images).numpy()


def sklearn_knn(bank, labels):
    def weights(distances):
        return np.exp((1 - distances) / 0.07)

    knn = KNeighborsClassifier(20, metric="cosine", weights=weights)
    return knn.fit(bank - bank.mean(0), labels)


def test_the_scores_are_scikit_learns_over_the_whole_bank(smoke, garments):
    folder, results = smoke
    task = load_task(folder / "model_final.pth")
    training = build_dataset(task.cfg, "fashion_mnist_sample_train")
    bank, scored = features_of(task, training), select(garments, np.arange(300))
    knn = sklearn_knn(bank, training.labels)
    expected = knn.score(features_of(task, scored) - bank.mean(0), scored.labels)
    assert (results["bank_size"], results["num_samples"]) == (len(training), 300)
    assert results["knn_accuracy"] == pytest.approx(expected, abs=0.004) and expected > 0.4
    guesses = DefaultPredictor(folder / "model_final.pth")(scored.images)
    hits = [each.label == scored.classes[k] for each, k in zip(guesses, scored.labels, strict=True)]
    assert results["probe_accuracy"] == pytest.approx(np.mean(hits)) and np.mean(hits) > 0.2


def test_eval_only_repeats_the_scores_and_leaves_out_a_probe_that_never_trained(smoke, tmp_path):
    folder, results = smoke
    assert DefaultTrainer.test(load_config(SMOKE, ["OUTPUT_DIR", folder]))[TEST] == results
    torch.save(read_checkpoint(folder / "model_final.pth")["model"], tmp_path / "bare.pth")
    cfg = load_config(SMOKE, ["OUTPUT_DIR", tmp_path, "MODEL.WEIGHTS", tmp_path / "bare.pth"])
    # Bare weights do not record the memory layout, which affects rounding.
    expected = {name: value for name, value in results.items() if "probe" not in name}
    assert DefaultTrainer.test(cfg)[TEST] == pytest.approx(expected)


def test_the_backbone_loads_into_finetune(smoke, photos, tmp_path):
    weights = smoke[0] / "model_final.pth"
    settings = {"MODEL.NAME": "convnet", "MODEL.ARGS": "{widths: [8, 16, 32], neck: average}"}
    settings |= {"MODEL.WEIGHTS": weights, "DATASETS.TRAIN": photos / "sorted"}
    trainer = DefaultTrainer(load_config("finetune", words(settings | {"OUTPUT_DIR": tmp_path})))
    loaded, stored = trainer.model.state_dict(), read_checkpoint(weights)["model"]
    assert loaded.keys() - stored.keys() == {"head.weight", "head.bias"}
    assert all(loaded[name].equal(value) for name, value in stored.items())


def test_labels_do_not_reach_the_backbone_and_predict_writes_features(photos, tmp_path):
    for name in "sorted", "flat":
        train(tmp_path / name, {"DATASETS.TRAIN": photos / name, "SOLVER.CLIP_GRAD_NORM": 0.01})
    labelled, unlabelled = (tmp_path / name / "model_final.pth" for name in ("sorted", "flat"))
    first, second = (read_checkpoint(path)["model"] for path in (labelled, unlabelled))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    for weights, name in (labelled, "found.npz"), (unlabelled, "found.csv"):
        arguments = [weights, photos / "flat", "--output", tmp_path / name]
        assert not main(["predict", *map(str, arguments)])
    task, arrays = load_task(unlabelled), np.load(tmp_path / "found.npz")
    expected = features_of(task, build_dataset(task.cfg, photos / "flat"))
    _, *rows = csv.reader((tmp_path / "found.csv").read_text().splitlines())
    assert [row[0] for row in rows] == arrays["paths"].tolist()
    np.testing.assert_allclose(arrays["features"], expected, atol=1e-5)
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, atol=1e-5)


def test_without_training_labels_another_bank_votes_or_the_other_test_images(photos, tmp_path):
    data = {"DATASETS.TRAIN": photos / "flat", "DATASETS.TEST": photos / "other"}
    voted = train(tmp_path / "a", data | {"BANK.DATASET": photos / "sorted"})["other"]
    alone = train(tmp_path / "b", data | {"TEST.IMS_PER_BATCH": 10})["other"]
    task = load_task(tmp_path / "a/model_final.pth")
    voters, scored = (build_dataset(task.cfg, photos / name) for name in ("sorted", "other"))
    bank, queries = features_of(task, voters), features_of(task, scored)
    expected = sklearn_knn(bank, voters.labels).score(queries - bank.mean(0), scored.labels)
    assert voted["knn_accuracy"] == expected and "probe_accuracy" not in voted
    distances, nearest = sklearn_knn(queries, scored.labels).kneighbors()  # without each itself
    votes = np.eye(3)[scored.labels[nearest]] * np.exp((1 - distances) / 0.07)[..., None]
    left_out = votes.sum(1).argmax(1)
    assert alone["knn_accuracy"] == (left_out == scored.labels)[:30].mean()
    assert alone["bank_size"] == 60
    assert "that dataset's other images" in (tmp_path / "b/log.txt").read_text()


def test_a_collapse_is_logged_and_warned_of_beside_the_results(smoke, tmp_path):
    plugin = tmp_path / "pull.py"
    plugin.write_text(
        "from toolkit.tasks import TASK_REGISTRY\n"
        "from toolkit_self_supervised import Mlp, SelfSupervisedTask\n"
        "@TASK_REGISTRY.register()\n"
        "class PullTogether(SelfSupervisedTask):\n"
        "    def __init__(self, cfg, info):\n"
        "        super().__init__(cfg, info)\n"
        "        self.projector = Mlp(self.width, 8)\n"
        "    def objective(self, embeddings, large_views):\n"
        "        return (embeddings - 5).square().mean()\n"
    )
    settings = {"PLUGINS": plugin, "TASK.NAME": "PullTogether", "SOLVER.BASE_LR": 0.1}
    train(tmp_path / "run", settings | {"SOLVER.MAX_ITER": 60, "LOG_PERIOD": 30})
    assert (tmp_path / "run/log.txt").read_text().count("The embeddings have collapsed") == 2
    assert "features/spread" in (tmp_path / "run/metrics.json").read_text()
    assert "collapsed" not in (smoke[0] / "log.txt").read_text()


def test_a_queue_longer_than_the_data_is_warned_of(photos, tmp_path):
    train(tmp_path, {"TASK.NAME": "moco", "DATASETS.TRAIN": photos / "flat"})
    assert "4096 keys of only 60 images" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("recipe", [*METHODS, "finetune"])
def test_the_cifar_recipes_take_a_step(recipe, photos, tmp_path):
    settings = QUICK | {"DATASETS.TRAIN": photos / "sorted", "SOLVER.MAX_ITER": 1}
    cfg = load_config(f"self_supervised/{recipe}", words(settings | {"OUTPUT_DIR": tmp_path}))
    DefaultTrainer(cfg).train()
    assert read_checkpoint(tmp_path / "model_final.pth")["model"]["body.3.0.weight"].shape[0] == 256


def test_deep_images_of_five_bands_train_once_hue_is_off(tmp_path):
    (tmp_path / "scenes").mkdir()
    for index, scene in enumerate(np.random.default_rng(0).integers(4000, size=(15, 20, 20, 5))):
        np.save(tmp_path / f"scenes/{index}.npy", scene.astype(np.uint16))
    data = {"DATASETS.TRAIN": tmp_path / "scenes"}
    with pytest.raises(UserError, match=r"5 bands\. Set hue to 0"):
        train(tmp_path / "a", data)
    listed = "[random_resized_crop, {NAME: color_jitter, ARGS: {hue: 0}}, gaussian_blur]"
    train(tmp_path / "b", data | {"INPUT.AUGMENTATIONS": listed})
    weights = read_checkpoint(tmp_path / "b/model_final.pth")["model"]["body.0.0.weight"]
    assert weights.shape[1] == 5 and weights.isfinite().all()


def test_preview_shows_each_view(tmp_path):
    trainer = DefaultTrainer(config(tmp_path))
    views = [
        torch.full((2, 1, side, side), level) for side, level in [(4, 0.0), (4, 1.0), (2, 0.5)]
    ]
    shown = trainer.task.input_images((views, None))
    levels = [trainer.task.spec.to_uint8(view)[0, 0, 0, 0].item() for view in views]
    expected = torch.tensor([*levels, 255]).view(2, 2).kron(torch.ones(4, 4)) / 255
    torch.testing.assert_close(shown, expected.expand(2, 3, 8, 8))


def test_a_copy_of_a_methods_file_is_a_plugin(tmp_path):
    mine = Path(shutil.copy(simclr.__file__, tmp_path / "mine.py"))
    mine.write_text(mine.read_text().replace('"simclr"', '"my_simclr"'))
    train(tmp_path / "a", {"PLUGINS": mine, "TASK.NAME": "my_simclr"})
    train(tmp_path / "b")
    first, second = (read_checkpoint(tmp_path / name / "model_final.pth") for name in "ab")
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


class Stop(HookBase):
    def after_step(self):
        if self.trainer.iter == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Stopping(DefaultTrainer):
    def build_hooks(self):
        return [Stop(), *super().build_hooks()]


@pytest.mark.parametrize("method", METHODS[1:])
def test_teachers_and_memories_resume_exactly_even_if_frozen_weights_are_skipped(method, tmp_path):
    settings = {"TASK.NAME": method, "CHECKPOINT.SKIP_FROZEN": True}
    train(tmp_path / "whole", settings)
    with pytest.raises(Preempted):
        Stopping(config(tmp_path / "broken", settings)).train()
    resumed = DefaultTrainer(config(tmp_path / "broken", settings), resume=True)
    before = {name: value.clone() for name, value in resumed.task.state_dict().items()}
    resumed.train()
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None
    assert not any(value.equal(before[name]) for name, value in resumed.task.named_parameters())
    memories = [name for name in before if name.endswith(".value")]
    assert len(memories) == (method != "byol")
    assert not any(resumed.task.state_dict()[name].equal(before[name]) for name in memories)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SOLVER.ACCUMULATION_STEPS": 2}, "needs its whole batch at once"),
        ({"SOLVER.IMS_PER_BATCH": 1}, "IMS_PER_BATCH must exceed 1"),
        ({"INPUT.AUGMENTATIONS": []}, "views would be the same"),
        ({"VIEWS.COUNT": 1, "VIEWS.SMALL_COUNT": 0}, "needs two views"),
        ({"VIEWS.SMALL_SCALE": [0.5, 0.1]}, "SMALL_SCALE must be"),
        ({"VIEWS.SIZE": [8, 8, 8]}, "VIEWS.SIZE must be"),
        ({"MODEL.ARGS.neck": "flatten"}, "cannot take views of 12×12"),
        ({"TASK.ARGS.temperature": 0}, "temperature.* above 0"),
        ({"TASK.NAME": "byol", "TASK.ARGS.momentum": 1.5}, "momentum must be from 0 to 1"),
        ({"DATASETS.TEST": "fashion_mnist_sample_train"}, "vote for itself"),
        ({"DATASETS.TEST": "flat"}, "has no labels for the kNN"),
        ({"DATASETS.TEST": "other", "BANK.DATASET": "flat"}, "BANK.DATASET has no labels"),
        ({"DATASETS.TEST": "other"}, "classes that the training data lacks"),
        ({"TEST.EVALUATORS": "classification"}, "Remove TEST.EVALUATORS"),
    ],
)
def test_refusals_before_training(settings, message, photos, tmp_path):
    settings = {k: photos / v if v in ("flat", "other") else v for k, v in settings.items()}
    with pytest.raises(UserError, match=message):
        DefaultTrainer(config(tmp_path, settings))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["simclr", "moco"])
def test_toolkit_check(method):
    check_config(SMOKE, ["TASK.NAME", method])


@pytest.mark.slow
def test_two_processes_resume_exactly_and_see_the_whole_batch(tmp_path):
    script = Path(__file__).with_name("on_two_processes.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_benchmark_runs():
    pytest.importorskip("lightly")
    command = [sys.executable, "-m", "dev.benchmarks.simclr", "--cpu-time"]
    done = subprocess.run([*command, "--steps=1", "--rounds=1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0
