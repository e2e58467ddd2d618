"""The three train types, from config to prediction."""

import csv
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.config import load_config
from toolkit.data import build_dataset
from toolkit.engine import DefaultPredictor, DefaultTrainer, HookBase, load_task
from toolkit.modeling import forward_features, get_head
from toolkit.testing import check_config
from toolkit.utils import UserError

TEST = "fashion_mnist_sample_test"
CONFIGS = Path(__file__).parents[1] / "configs"
TYPES = {
    "finetune": {},
    "linear": {"KNN.TRAIN_TYPE": "linear", "INPUT.AUGMENTATIONS": []},
    "knn": {"KNN.TRAIN_TYPE": "knn", "INPUT.AUGMENTATIONS": []},
}


def config(folder, settings=None):
    quick = {"KNN.PER_CLASS": 10, "SOLVER.MAX_EPOCHS": 2, "SOLVER.IMS_PER_BATCH": 20}
    quick |= {"TEST.MAX_BATCHES": 1, "TEST.IMS_PER_BATCH": 50, "TENSORBOARD.ENABLED": False}
    quick |= {"OUTPUT_DIR": folder, "KNN.CACHE_DIR": folder / "cache", "DATALOADER.NUM_WORKERS": 0}
    pairs = (quick | (settings or {})).items()
    return load_config("knn/smoke", [word for pair in pairs for word in pair])


@pytest.fixture(scope="module", params=TYPES)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    settings = TYPES[request.param]
    return folder, settings, DefaultTrainer(config(folder, settings)).train()


@pytest.fixture(scope="module")
def garments():
    return build_dataset(load_config("knn/smoke"), TEST)


def test_a_checkpoint_alone_predicts_what_was_reported(run, garments):
    folder, _, results = run
    predictor = DefaultPredictor(folder / "model_best.pth")
    assert predictor.task.bank.size == 80  # neither the held-out images nor TEST.MAX_BATCHES count
    found = torch.stack([each.probabilities for each in predictor(garments.images[:50])])
    labels = garments.targets[:50]
    assert results[TEST]["accuracy"] == (found.argmax(1) == labels).sum().item() / 50 > 0.25
    assert results[TEST]["loss"] == pytest.approx(F.nll_loss(found.log(), labels).item(), rel=1e-3)


def test_each_part_is_reported_with_its_own_accuracy(run, garments):
    folder, _, results = run
    task, scores = load_task(folder / "model_best.pth"), results[TEST]
    with torch.no_grad():
        found = forward_features(task.model, task.spec.normalize(garments.images[:50]))
    parts = {"knn": task.bank(found.pooled("max"), scores["knn_k"], scores["knn_temperature"])}
    parts |= {"classifier": found.logits} if task.train_type != "knn" else {}
    for name, outputs in parts.items():
        hits = (outputs.argmax(1) == garments.targets[:50]).sum().item()
        assert scores[f"{name}_accuracy"] == hits / 50


def test_reports(run):
    folder, _, results = run
    with (folder / "tuning.csv").open() as file:
        best = max(float(row["accuracy"]) for row in csv.DictReader(file))
    held_out = results["held_out"]
    assert held_out["accuracy"] == pytest.approx(best)
    assert best >= max(held_out["knn_accuracy"], held_out.get("classifier_accuracy", 0))
    assert len(Image.open(folder / TEST / "neighbours.png").getcolors(10**6)) > 200


@pytest.mark.parametrize("data", [{}, {"DATASETS.TRAIN": []}])
def test_eval_only_repeats_the_result(run, data):
    folder, settings, results = run
    cfg = config(folder, settings | data | {"MODEL.WEIGHTS": folder / "model_best.pth"})
    assert DefaultTrainer.test(cfg)[TEST] == results[TEST]


def test_worked_prediction(tmp_path):
    fixed = {"KNN.K": 3, "KNN.TEMPERATURE": 1, "KNN.MIX": 0.5, "DATASETS.VAL_FRACTION": 0}
    trainer = DefaultTrainer(config(tmp_path, TYPES["linear"] | fixed))
    trainer.train()
    trainer.task.bank.vote = lambda *_: torch.tensor([[0.762778, 0.237222, 0]])
    mixed = trainer.task._joint(torch.tensor([[0.5, 1, -1]]), ())
    assert mixed.exp()[0].tolist() == pytest.approx([0.555493, 0.405659, 0.038848], abs=1e-5)


def test_the_test_set_has_no_say_in_tuning(tmp_path):
    tuned = []
    for index, dataset in enumerate([TEST, "fashion_mnist_sample_train"]):
        cfg = config(tmp_path / str(index), TYPES["linear"] | {"DATASETS.TEST": [dataset]})
        scores = DefaultTrainer(cfg).train()[dataset]
        tuned.append([scores[f"joint_{name}"] for name in ("k", "temperature", "mix")])
    assert tuned[0] == tuned[1]


@pytest.mark.parametrize("train_type", ["linear", "finetune"])
def test_the_loss_gets_each_images_leave_one_out_vote(tmp_path, train_type):
    """With a frozen backbone and no augmentation, an image left in would always vote for itself."""
    settings = {"KNN.TRAIN_TYPE": train_type, "INPUT.AUGMENTATIONS": [], "KNN.K": 1}
    trainer = DefaultTrainer(config(tmp_path, settings | {"SOLVER.ACCUMULATION_STEPS": 3}))
    task, data, seen = trainer.task, trainer.train_dataset, []
    for parameter in set(task.model.parameters()) - set(get_head(task.model).parameters()):
        parameter.requires_grad_(False)
    task.criterion.register_forward_pre_hook(
        lambda _, args: seen.extend(zip(*args[1:], strict=True))
    )
    trainer.train()
    with torch.no_grad():
        vectors = forward_features(task.model.eval(), task.spec.normalize(data.images)).pooled(
            "max"
        )
    nearest = NearestNeighbors(n_neighbors=1).fit(F.normalize(vectors - vectors.mean(0)))
    agrees = data.labels[nearest.kneighbors()[1][:, 0]] == data.labels
    assert 0 < agrees.sum() < 80
    expected = sorted(zip(data.labels.tolist(), agrees.tolist(), strict=True))
    assert sorted((int(label), float(support)) for label, support in seen[-80:]) == expected


def test_fine_tuning_rebuilds_the_bank_once_an_epoch(tmp_path):
    banks = []

    class Watch(HookBase):
        def before_step(self):
            banks.append(self.trainer.task.epoch_bank.entries.sum().item())

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), Watch()]

    Trainer(config(tmp_path, {"TEST.EVAL_PERIOD": 3, "EMA.ENABLED": True})).train()
    assert banks == [banks[0]] * 4 + [banks[4]] * 4 and banks[0] != banks[4]
    assert len(DefaultPredictor(tmp_path / "model_final.pth")(torch.zeros(1, 1, 28, 28))) == 1


@pytest.mark.parametrize("train_type", ["linear", "finetune"])
def test_resume_within_an_epoch_is_exact(tmp_path, train_type):
    settings = TYPES[train_type] | {"SOLVER.CHECKPOINT_PERIOD": 5}
    DefaultTrainer(config(tmp_path / "a", settings)).train()
    middle = tmp_path / "a" / "model_0000004.pth"
    DefaultTrainer(config(tmp_path / "b", settings), resume_from=str(middle)).train()
    first, second = (read_checkpoint(tmp_path / name / "model_final.pth") for name in "ab")
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    if train_type == "finetune":  # that checkpoint's bank is a step older than its weights
        with pytest.raises(UserError, match="other weights"):
            DefaultPredictor(middle)(torch.zeros(1, 28, 28))


def test_knn_joins_a_classifier_that_was_trained_without_it(tmp_path):
    plain = {"LOSS.NAME": "cross_entropy", "DATASETS.TRAIN": [TEST], "SOLVER.MAX_ITER": 5}
    trained = DefaultTrainer(config(tmp_path, plain | {"TASK.NAME": "classification"})).train()
    joined = DefaultTrainer.test(config(tmp_path, {"MODEL.WEIGHTS": tmp_path / "model_best.pth"}))
    assert joined[TEST]["classifier_accuracy"] == trained[TEST]["accuracy"]
    assert joined[TEST]["accuracy"] > trained[TEST]["accuracy"]


def test_a_frozen_backbone_with_a_plain_loss_has_its_bank_after_the_trial_evaluation(tmp_path):
    cfg = config(tmp_path, {"LOSS.NAME": "cross_entropy", "SOLVER.FREEZE": ["body"]})
    assert DefaultTrainer(cfg).train()[TEST]["knn_accuracy"] > 0.25


def test_a_run_without_evaluation_data_still_predicts(tmp_path):
    fixed = {"KNN.K": 3, "KNN.TEMPERATURE": 1, "KNN.MIX": 0.5, "DATASETS.VAL_FRACTION": 0}
    DefaultTrainer(config(tmp_path, fixed | {"DATASETS.TEST": [], "LOSS.NAME": "focal"})).train()
    assert DefaultPredictor(tmp_path / "model_final.pth").task.bank.size == 100


def test_folders_with_a_lone_example_and_a_huge_k(tmp_path, garments, capsys):
    for label, count in (1, 10), (8, 10), (9, 1):
        (folder := tmp_path / "photos" / garments.classes[label]).mkdir(parents=True)
        for index, image in enumerate(garments.images[garments.targets == label][:count]):
            Image.fromarray(image[0].numpy()).save(folder / f"{index}.png")
    settings = {"DATASETS.TRAIN": tmp_path / "photos", "DATASETS.TEST": [], "KNN.K": 1000}
    settings |= {"SOLVER.IMS_PER_BATCH": 17, "KNN.MIX": 1, "KNN.TEMPERATURE": 1e-4, "LOG_PERIOD": 1}
    results = DefaultTrainer(config(tmp_path / "run", TYPES["linear"] | settings)).train()
    log = capsys.readouterr().out
    assert results["held_out"]["knn_k"] == 17 and "one training image: Ankle boot." in log
    rows = map(json.loads, (tmp_path / "run" / "metrics.json").read_text().splitlines())
    assert all(math.isfinite(row["loss"]) for row in rows)
    assert all(map(math.isfinite, results["held_out"].values()))
    checkpoint = tmp_path / "run" / "model_best.pth"
    assert main(["predict", str(checkpoint), str(folder / "0.png")]) == 0
    assert DefaultPredictor(checkpoint)(folder / "0.png").label == "Ankle boot"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DATASETS.VAL_FRACTION": 0}, "tuned on held-out data"),
        ({"DATASETS.VAL_FRACTION": 0, "DATASETS.VAL": [TEST]}, "that is reported"),
        ({"KNN.TRAIN_TYPE": "linear"}, "INPUT.AUGMENTATIONS must"),
        ({"INPUT.AUGMENTATIONS": ["mixup"]}, "one label for each sample"),
        ({"KNN.MIX": []}, "KNN.MIX is empty"),
        ({"KNN.TEMPERATURE": 0}, "KNN.TEMPERATURE"),
        ({"TEST.FLIP": True}, "TEST.FLIP"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        DefaultTrainer(config(tmp_path, settings))


@pytest.mark.parametrize("name", ["finetune", "linear", "linear_self_supervised"])
def test_sweeps_name_real_keys_and_scale_their_rates(name):
    path = CONFIGS / "sweeps" / f"{name}.sweep.yaml"
    sweep = yaml.safe_load(path.read_text())
    pairs = (sweep["SET"] | {key: values[0] for key, values in sweep["GRID"].items()}).items()
    cfg = load_config(path.parent / sweep["CONFIG"], [word for pair in pairs for word in pair])
    largest = {"finetune": 0.05, "linear": 0.5, "linear_self_supervised": 40}
    rate = cfg.SOLVER.BASE_LR * 256 / cfg.SOLVER.IMS_PER_BATCH
    assert rate == pytest.approx(largest[name])


@pytest.mark.slow
def test_export_carries_the_bank(tmp_path, garments):
    DefaultTrainer(config(tmp_path)).train()
    checkpoint, path = tmp_path / "model_best.pth", tmp_path / "joint.pt2"
    assert main(["export", str(checkpoint), "--output", str(path)]) == 0
    task = load_task(checkpoint)
    images = task.spec.normalize(garments.images[:3]).contiguous()
    torch.testing.assert_close(torch.export.load(path).module()(images), task.predict(images))


@pytest.mark.slow
@pytest.mark.parametrize("train_type", TYPES)
def test_toolkit_check(tmp_path, train_type):
    settings = TYPES[train_type] | {"KNN.CACHE_DIR": tmp_path}
    check_config("knn/smoke", [word for pair in settings.items() for word in pair])
