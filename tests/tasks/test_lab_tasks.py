"""Deep images, numbers and label sets: trained, evaluated, predicted and exported with no code."""

import csv
import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn import metrics

from toolkit.cli import main
from toolkit.engine import DefaultPredictor
from toolkit.evaluation.vectors import MultilabelEvaluator, RegressionEvaluator


def quickstart(folder, *opts, status=0):
    words = ["OUTPUT_DIR", folder / "run", "DATASETS.TEST", "[]", "TENSORBOARD.ENABLED", "false"]
    words += ["DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 16, "TEST.EVAL_PERIOD", 0, *opts]
    assert main(["train", "--config-file", "quickstart", *map(str, words)]) == status
    return None if status else json.loads((folder / "run" / "results.json").read_text())


def predicted(folder, *inputs):
    table, checkpoint = folder / "out.csv", folder / "run" / "model_final.pth"
    assert main(["predict", str(checkpoint), *map(str, inputs), "-o", str(table)]) == 0
    return list(csv.DictReader(table.read_text().splitlines()))


def test_dim_sixteen_bit_classes_are_told_apart(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for split in "train", "test":
        for name, low in ("dim", 140), ("bright", 280):
            (tmp_path / split / name).mkdir(parents=True)
            for index in range(24):
                counts = rng.integers(low, low + 81, (16, 16), np.uint16)
                tifffile.imwrite(tmp_path / split / name / f"{index}.tif", counts)
    data = "DATASETS.TRAIN", tmp_path / "train", "DATASETS.TEST", tmp_path / "test"
    assert quickstart(tmp_path, *data)["test"]["accuracy"] == 1
    assert "INPUT.RANGE auto chose [140, 360]" in capsys.readouterr().out
    rows = predicted(tmp_path, tmp_path / "test")
    assert [row["label"] for row in rows] == ["bright"] * 24 + ["dim"] * 24
    predictor = DefaultPredictor(tmp_path / "run" / "model_final.pth")
    assert predictor(np.full((16, 16), 320, np.uint16)).label == "bright"

    Image.new("L", (16, 16), 200).save(tmp_path / "view.png")
    assert main(["predict", str(tmp_path / "run/model_final.pth"), str(tmp_path / "view.png")]) == 2
    assert "view.png has 8 bits" in capsys.readouterr().err


def write_houses(folder, count=96):
    rng = np.random.default_rng(0)
    shades = rng.uniform(40, 200, count)
    for index, shade in enumerate(shades):
        Image.fromarray(rng.normal(shade, 8, (16, 16)).astype(np.uint8)).save(
            folder / f"{index}.png"
        )
    prices = 150_000 + 400 * shades
    lines = [f"{index},{price:.2f}" for index, price in enumerate(prices)]
    (folder / "train.csv").write_text("\n".join(["id,price", *lines]))
    return prices


def test_prices_are_learned_predicted_and_exported_in_their_own_units(tmp_path):
    prices = write_houses(tmp_path)
    opts = "TASK", "regression", "DATASETS.TRAIN", tmp_path / "train.csv", "DATASETS.FOLDS", 4
    found = quickstart(tmp_path, *opts)["held_out"]
    assert found["r2"] > 0.9 and 100 < found["mae"] < 5000 and found["num_samples"] == 24
    files = [tmp_path / f"{index}.png" for index in range(len(prices))]
    said = [float(row["price"]) for row in predicted(tmp_path, *files)]
    assert metrics.r2_score(prices, said) > 0.9

    checkpoint = tmp_path / "run" / "model_final.pth"
    assert main(["export", str(checkpoint), "-o", str(tmp_path / "model.pt2")]) == 0
    predictor = DefaultPredictor(checkpoint)
    inputs = torch.stack([predictor.preprocess(file) for file in files[:3]]).contiguous()
    exported = torch.export.load(tmp_path / "model.pt2").module()(inputs)
    assert exported[:, 0].tolist() == pytest.approx(said[:3], rel=1e-5)
    assert predictor(files[0]) == {"price": pytest.approx(said[0], rel=1e-5)}


def test_classification_refuses_prices(tmp_path, capsys):
    write_houses(tmp_path, 40)
    quickstart(tmp_path, "DATASETS.TRAIN", tmp_path / "train.csv", "LOSS", "mse", status=2)
    assert "TASK regression" in capsys.readouterr().err


def test_label_sets_are_learned_and_predicted(tmp_path):
    rng, names = np.random.default_rng(0), np.array(["mildew", "rust", "scab"])
    present = rng.random((96, 3)) < 0.4
    for index, own in enumerate(present):
        pixels = rng.normal(70 + 100 * own, 10, (16, 16, 3)).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    cells = [" ".join(names[own]) for own in present]
    lines = [f"{index},{cell}" for index, cell in enumerate(cells)]
    (tmp_path / "train.csv").write_text("\n".join(["image,labels", *lines[:72]]))
    ticks = [f"{index},{c:d},{a:d},{b:d}" for index, (a, b, c) in enumerate(present.tolist())]
    (tmp_path / "test.csv").write_text("\n".join(["id,scab,mildew,rust", *ticks[72:]]))
    data = "DATASETS.TRAIN", tmp_path / "train.csv", "DATASETS.TEST", tmp_path / "test.csv"
    found = quickstart(tmp_path, "TASK", "multilabel", *data)["test"]
    assert found["mean_ap"] == 1 and found["macro_f1"] == 1
    rows = predicted(tmp_path, *(tmp_path / f"{index}.png" for index in range(72, 96)))
    assert [row["labels"] for row in rows] == cells[72:]


def score(evaluator, outputs, targets):
    evaluator.reset()
    for rows in slice(7), slice(7, None):
        evaluator.process((None, torch.tensor(targets[rows])), torch.tensor(outputs[rows]))
    return evaluator.evaluate()


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    true = (rng.random((40, 5)) < [0.5, 0.2, 0.1, 0, 1]).astype(np.float32)
    logits = rng.normal(true - 0.5, 1).round(1).astype(np.float32)  # rounded, to make ties
    found = score(MultilabelEvaluator(), logits, true)
    present = true.any(0)
    expected = metrics.average_precision_score(true[:, present], logits[:, present])
    assert found["mean_ap"] == pytest.approx(expected)
    assert found["exact_match"] == pytest.approx(metrics.accuracy_score(true, logits > 0))
    for kind in "macro", "micro":
        expected = metrics.f1_score(true, logits > 0, average=kind, zero_division=np.nan)
        assert found[f"{kind}_f1"] == pytest.approx(expected)

    true, said = true.astype(float), logits.astype(float)
    found = score(RegressionEvaluator(list("abcde")), said, true)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(true, said))
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(true, said))
    assert found["r2"] == pytest.approx(metrics.r2_score(true, said))
    assert found["r2_b"] == pytest.approx(metrics.r2_score(true[:, 1], said[:, 1]))
