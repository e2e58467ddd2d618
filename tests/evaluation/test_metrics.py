"""The metrics that `fit` chooses or wraps, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from toolkit.config import build_component
from toolkit.evaluation import EVALUATOR_REGISTRY, ClassificationEvaluator
from toolkit.evaluation.adapters import as_evaluators
from toolkit.evaluation.evaluator import lower_is_better

generator = torch.Generator().manual_seed(0)
LABELS = torch.randint(2, (50,), generator=generator)
LOGITS = (torch.randn(50, generator=generator) + LABELS).round(decimals=1)  # with ties


def score(evaluator, outputs, targets, size=4, **arguments):
    if isinstance(evaluator, str):
        evaluator = build_component(EVALUATOR_REGISTRY, {"NAME": evaluator, "ARGS": arguments})
    evaluator.reset()
    for some_outputs, some_targets in zip(outputs.split(size), targets.split(size), strict=True):
        evaluator.process((None, some_targets), some_outputs)
    return evaluator.evaluate()


FORMS = [LOGITS, LOGITS[:, None], torch.stack([-LOGITS, LOGITS], 1) / 2]


@pytest.mark.parametrize("outputs", FORMS)
def test_binary_metrics_from_one_logit_or_two(outputs):
    assert score("binary", outputs, LABELS) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(LABELS, LOGITS > 0),
            "auroc": sk.roc_auc_score(LABELS, LOGITS),
            "f1": sk.f1_score(LABELS, LOGITS > 0),
            "precision": sk.precision_score(LABELS, LOGITS > 0),
            "recall": sk.recall_score(LABELS, LOGITS > 0),
            "num_samples": 50,
        }
    )


@pytest.mark.parametrize("outputs", FORMS)
@pytest.mark.parametrize("size", [1, 4, 50])
def test_torchmetrics_do_not_depend_on_the_batch_size(outputs, size):
    pytest.importorskip("torchmetrics")
    for name, expected in [
        ("AUROC", sk.roc_auc_score(LABELS, LOGITS)),
        ("Accuracy", sk.accuracy_score(LABELS, LOGITS > 0)),
    ]:
        options = {"task": "binary"}
        found = score("torchmetrics", outputs, LABELS.float(), size, metric=name, options=options)
        assert found == pytest.approx({name.lower(): expected})


def test_multiclass_torchmetrics_take_a_softmax_of_every_batch():
    library = pytest.importorskip("torchmetrics")
    logits, labels = torch.rand(30, 3, generator=generator) * 1.1, torch.arange(30) % 3
    collection = library.MetricCollection({"area": library.AUROC("multiclass", num_classes=3)})
    (evaluator,) = as_evaluators(collection)
    expected = sk.roc_auc_score(labels, logits.softmax(1), multi_class="ovr")
    assert score(evaluator, logits, labels, 1) == pytest.approx({"area": expected})


def test_a_label_that_no_sample_has_does_not_lower_a_perfect_score():
    true = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 0]])
    found = score("multilabel", true * 2 - 1, true)
    assert (found["mean_ap"], found["macro_f1"]) == (1, 1)


@pytest.mark.parametrize("axis", [1, -1])
def test_tokens_are_scored_where_they_have_a_label(axis):
    logits, labels = torch.randn(9, 4, 4), torch.randint(4, (9, 4))
    labels[::2, 2:] = -100
    kept = labels != -100
    true, said = labels[kept], logits.argmax(axis)[kept]
    found = score("tokens", logits, labels, num_classes=4, class_axis=axis)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(true, said))
    assert found["macro_f1"] == pytest.approx(sk.f1_score(true, said, average="macro"))
    assert found["num_tokens"] == 26


def test_an_ignored_label_is_left_out_of_the_metrics_and_the_reports(tmp_path):
    labels = torch.tensor([0, -100, 1, 1, -100])
    found = score(
        ClassificationEvaluator(2, output_dir=tmp_path), torch.eye(2)[[0, 0, 1, 0, 1]], labels
    )
    assert (found["accuracy"], found["num_samples"]) == (2 / 3, 3)
    rows = (tmp_path / "predictions.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["0", "2", "3"]
    assert np.load(tmp_path / "logits.npz")["labels"].tolist() == labels.tolist()


def test_a_function_gets_its_arguments_in_its_own_order():
    def spread(outputs, targets):
        return outputs.std() - targets.std()

    targets = LOGITS * 2 + LABELS
    found = [score(each, LOGITS, targets) for each in as_evaluators([spread, sk.r2_score])]
    assert found[0] == {"spread": LOGITS.std() - targets.std()}
    assert found[1] == {"r2_score": sk.r2_score(targets.numpy(), LOGITS.numpy())}


def test_only_a_whole_known_name_has_a_direction():
    names = ["l1", "val_loss", "loss/dice", "mask/AP", "accuracy_2", "accuracy_gap", "dice_loss"]
    found = [lower_is_better(name, []) for name in names]
    assert found == [True, True, True, False, False, None, None]
