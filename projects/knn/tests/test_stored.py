"""Training on stored features, and storing them."""

import csv

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from toolkit.cli import main
from toolkit.config import load_config
from toolkit.data import build_dataset
from toolkit.engine import DefaultTrainer
from toolkit.modeling import forward_features
from toolkit.utils import UserError

FIXED = {"KNN.K": 1, "KNN.TEMPERATURE": 1, "KNN.MIX": 1, "DATASETS.VAL_FRACTION": 0}


def trainer(folder, recipe, settings):
    quick = {"OUTPUT_DIR": folder / recipe, "SOLVER.MAX_ITER": 2, "TENSORBOARD.ENABLED": False}
    pairs = (quick | settings).items()
    return DefaultTrainer(load_config(f"knn/{recipe}", [word for pair in pairs for word in pair]))


@pytest.fixture
def arrays():
    rng, names = np.random.default_rng(0), np.array(["sick", "well"])
    labels = rng.integers(2, size=100)
    values = 300 * (rng.normal(size=(100, 5)) + labels[:, None])  # far from an image's scale
    train = {"X_train": values[:60], "y_train": names[labels[:60]]}
    return train | {"X_test": values[60:], "y_test": names[labels[60:]]}


def test_scores_and_predictions_are_scikit_learns(tmp_path, arrays):
    np.savez(path := tmp_path / "task.npz", **arrays)
    results = trainer(tmp_path, "features", FIXED | {"DATASETS.TRAIN": path}).train()
    mean = arrays["X_train"].mean(0)
    nearest = KNeighborsClassifier(1, metric="cosine").fit(
        arrays["X_train"] - mean, arrays["y_train"]
    )
    expected = nearest.predict(arrays["X_test"] - mean)
    assert 0.6 < results["test"]["accuracy"] == (expected == arrays["y_test"]).mean() < 1
    checkpoint, output = tmp_path / "features/model_final.pth", tmp_path / "labels.csv"
    assert main(["predict", str(checkpoint), str(path), "--output", str(output)]) == 0
    with output.open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == expected.tolist()


def test_a_test_set_of_one_class_keeps_its_label(tmp_path, arrays):
    ones = {"X_test": np.full((3, 5), 900), "y_test": np.ones(3, bool)}
    np.savez(
        path := tmp_path / "task.npz", **arrays | ones | {"y_train": arrays["y_train"] == "well"}
    )
    settings = FIXED | {"DATASETS.TRAIN": path, "DATASETS.TEST": path}
    assert trainer(tmp_path, "features", settings).train()["task.npz"]["accuracy"] == 1


def test_a_run_stores_the_features_that_its_head_gets(tmp_path):
    test = "fashion_mnist_sample_test"
    settings = {"KNN.TRAIN_TYPE": "knn", "INPUT.AUGMENTATIONS": [], "KNN.CACHE": False}
    settings |= {"KNN.SAVE_FEATURES": True, "KNN.PER_CLASS": 5, "TEST.MAX_BATCHES": 1}
    (run := trainer(tmp_path, "smoke", settings | {"TEST.IMS_PER_BATCH": 8})).train()
    task, data = run.task.eval(), build_dataset(run.cfg, test)
    with np.load(tmp_path / "smoke" / test / "features.npz") as stored, torch.no_grad():
        found = forward_features(task.model, task.spec.normalize(data.images[:8]))
        torch.testing.assert_close(torch.from_numpy(stored["X_test"]), found.embedding)
        assert stored["y_test"].tolist() == data.targets[:8].tolist()
        assert np.bincount(stored["y_train"]).tolist() == [5] * 10  # with the held-out images
        assert stored["classes"].tolist() == data.classes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": np.array([print] * 60)}, "holds Python objects"),
        ({"y_train": np.arange(59)}, "60 rows in X_train"),
        ({"y_train": np.linspace(0, 1, 60)}, "not whole numbers"),
        ({"y_train": np.arange(60) * 1e30}, "not whole numbers"),
        ({"X_train": np.full((60, 5), np.nan)}, "row 0 of X_train is NaN"),
        ({"X_test": np.ones((40, 1))}, "features of size 1"),
        ({"y_test": np.arange(40)}, "classes that the training data lacks"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, change, message):
    np.savez(path := tmp_path / "task.npz", **arrays | change)
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, "features", {"DATASETS.TRAIN": path})


@pytest.mark.parametrize(("name", "message"), [("newt.pkl", "run code"), ("a.npz", "is damaged")])
def test_other_files_are_refused_with_the_layout(tmp_path, name, message):
    (tmp_path / name).write_text("no arrays")
    with pytest.raises(UserError, match=f"(?s){message}.*X_train"):
        trainer(tmp_path, "features", {"DATASETS.TRAIN": tmp_path / name})
