import csv
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

from toolkit.evaluation import spool
from toolkit.evaluation.classification import ClassificationEvaluator
from toolkit.evaluation.reports import INK, confusion_picture, write_csv
from toolkit.utils import UserError, comm
from toolkit.utils.pictures import GAP, TILE


def sample(count=90, num_classes=8):
    """Imbalanced labels without the last class. Image i is filled with the value i."""
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(count, generator=generator) ** 2 * (num_classes - 1)).long()
    logits = torch.randn(count, num_classes, generator=generator)
    logits[range(count), labels] += 1
    images = torch.arange(count).view(-1, 1, 1, 1).expand(-1, 1, 4, 4) / 255
    return (images - 0.5) / 0.25, labels, logits


def feed(evaluator, images, labels, logits, batch=17):
    for start in range(0, len(labels), batch):
        rows = slice(start, start + batch)
        evaluator.process((images[rows], labels[rows]), logits[rows])
    return evaluator


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_metrics_equal_scikit_learn():
    images, labels, logits = sample()
    predicted, every = logits.argmax(1), range(8)
    assert feed(ClassificationEvaluator(8), images, labels, logits).evaluate() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5, labels=every),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "loss": metrics.log_loss(labels, logits.double().softmax(1).numpy(), labels=every),
            "num_samples": 90,
        }
    )


def test_few_classes_have_no_top5_and_reset_forgets():
    evaluator = feed(ClassificationEvaluator(3), *sample(num_classes=3))
    evaluator.reset()
    results = feed(evaluator, *sample(5, num_classes=3)).evaluate()
    assert results["num_samples"] == 5 and "top5_accuracy" not in results


def test_report_files(tmp_path):
    images, labels, logits = sample()
    names = ["=cmd()", "café", "a,b", "two\nlines", "猫", "-1", "x" * 300, "unseen"]
    shown = ["'=cmd()", *names[1:]]
    paths = [f"{index}.png" for index in range(90)]
    evaluator = ClassificationEvaluator(8, names, tmp_path, [0.5], [0.25], paths)
    feed(evaluator, images, labels, logits).evaluate()
    confidence, predicted = logits.softmax(1).max(1)

    rows = read(tmp_path / "predictions.csv")
    assert [row["path"] for row in rows] == paths
    assert [row["label"] for row in rows] == [shown[label] for label in labels]
    assert [row["predicted"] for row in rows] == [shown[label] for label in predicted]
    assert [float(row["probability"]) for row in rows] == pytest.approx(confidence.tolist(), 1e-5)

    rows = read(tmp_path / "per_class.csv")
    recall = metrics.recall_score(labels, predicted, labels=range(7), average=None)
    assert [float(row["accuracy"]) for row in rows[:7]] == pytest.approx(recall, 1e-5)
    assert (rows[7]["samples"], rows[7]["accuracy"]) == ("0", "")

    matrix = np.zeros((8, 8), int)
    for row in read(tmp_path / "confusion_matrix.csv"):
        matrix[shown.index(row["label"]), shown.index(row["predicted"])] = int(row["count"])
    assert (matrix == metrics.confusion_matrix(labels, predicted, labels=range(8))).all()
    assert (np.load(tmp_path / "logits.npz")["logits"] == logits.numpy()).all()

    worst = (confidence * (predicted != labels)).topk(8).indices.tolist()
    with Image.open(tmp_path / "mistakes.png") as picture:
        tiles = [picture.getpixel((GAP + n * (TILE + GAP), GAP))[0] for n in range(8)]
    assert tiles == worst


def test_shards_give_the_result_and_files_of_one_process(tmp_path, monkeypatch):
    data = sample()

    def evaluator(folder, rows):
        made = ClassificationEvaluator(8, None, tmp_path / folder, [0.5], [0.25])
        return feed(made, *(tensor[rows] for tensor in data))

    expected = evaluator("whole", slice(None)).evaluate()
    shards = [evaluator("shards", rows) for rows in (slice(0, 31), slice(31, 90), slice(90, 90))]
    sent, barrier, own = [None] * 3, threading.Barrier(3, timeout=60), threading.local()

    def all_gather(value):
        sent[own.rank] = value
        barrier.wait()
        values = list(sent)
        barrier.wait()
        return values

    def evaluate(rank):
        own.rank = rank
        return shards[rank].evaluate()

    monkeypatch.setattr(comm, "all_gather", all_gather)
    monkeypatch.setattr(comm, "get_rank", lambda: own.rank)
    monkeypatch.setattr(comm, "get_world_size", lambda: 3)
    monkeypatch.setattr(spool, "PIECE_BYTES", 500)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(evaluate, range(3))) == [expected] * 3
    for name in "predictions.csv", "logits.npz", "mistakes.png", "confusion_matrix.png":
        assert (tmp_path / "shards" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_an_earlier_picture_of_mistakes_does_not_outlive_them(tmp_path):
    images, labels, logits = sample()
    feed(ClassificationEvaluator(8, output_dir=tmp_path), images, labels, logits).evaluate()
    assert (tmp_path / "mistakes.png").exists()
    right = logits.argmax(1)
    feed(ClassificationEvaluator(8, output_dir=tmp_path), images, right, logits).evaluate()
    assert not (tmp_path / "mistakes.png").exists()


@pytest.mark.parametrize("count", [2, 100, 21_000])
def test_confusion_picture_has_labels_as_rows_and_a_bounded_size(count):
    last_taken_for_first = {(count - 1, 0): 3}
    picture = confusion_picture(last_taken_for_first, list(map(str, range(count))))
    rows, columns = np.nonzero((np.asarray(picture) == INK).all(2))
    assert rows.max() == picture.height - GAP - 1 and columns.min() < picture.width / 2
    assert max(picture.size) < 1500


@pytest.mark.parametrize(
    ("labels", "width", "message"),
    [([0, -1], 3, "label -1"), ([3, 0], 3, "from 0 to 2"), ([0, 1], 4, "N×3"), ([], 3, "no samp")],
)
def test_what_cannot_be_scored_is_explained(labels, width, message):
    evaluator = ClassificationEvaluator(3)
    with pytest.raises(UserError, match=message):
        evaluator.process((None, torch.tensor(labels)), torch.zeros(len(labels), width))
        evaluator.evaluate()


def test_csv_keeps_text_as_text(tmp_path):
    cells = ["@a", " =1", "-2+3", "-2", "a\rb", -0.5, float("nan")]
    write_csv(tmp_path / "table.csv", ["a"], [cells])
    assert (tmp_path / "table.csv").read_bytes() == b"a\n'@a,' =1,'-2+3,-2,\"a\rb\",-0.5,\n"


def test_batches_that_wait_on_a_device_are_all_counted(monkeypatch):
    expected = feed(ClassificationEvaluator(8), *sample()).evaluate()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr("toolkit.evaluation.classification.PENDING_BATCHES", 4)
    found = feed(ClassificationEvaluator(8), *sample(), batch=7).evaluate()
    assert found == pytest.approx(expected, rel=1e-12)
