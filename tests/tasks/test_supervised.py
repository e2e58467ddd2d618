"""The supervised task on ragged dict batches, with a loss that counts tokens."""

import pytest
import torch
from sklearn.metrics import mean_squared_error, median_absolute_error, roc_auc_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.config import build_component
from toolkit.data import DATASET_REGISTRY
from toolkit.evaluation import EVALUATOR_REGISTRY
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY
from toolkit.runs import read_rows


@DATASET_REGISTRY.register(name="test_sentences")
class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        return (torch.arange(1 + index % 9) + index) % 5

    def collate(self, sentences):
        tokens = pad_sequence(sentences, batch_first=True, padding_value=-1)
        return {
            "tokens": tokens,
            "extra": {"shift": 1},
            "targets": {"next": (tokens + 1) % 5, "valid": tokens >= 0},
        }


@MODEL_REGISTRY.register(name="test_tagger")
class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(6, 5)

    def forward(self, tokens, extra):
        return {"logits": super().forward(tokens + extra["shift"])}


@LOSS_REGISTRY.register(name="test_per_token")
class PerToken(nn.Module):
    def forward(self, outputs, targets):
        logits = outputs["logits"][targets["valid"]]
        fit = nn.functional.cross_entropy(logits, targets["next"][targets["valid"]])
        return {"fit": fit, "size": 0.01 * logits.square().mean()}

    def count(self, targets):
        return targets["valid"].sum()


def test_a_loss_with_its_own_count_accumulates_and_evaluates_exactly(train):
    opts = ["DATASETS", "{TRAIN: test_sentences, TEST: test_sentences}", "MODEL", "test_tagger"]
    opts += ["LOSS", "test_per_token", "TEST.EVALUATORS", "[]", "HOOKS", "[]"]
    whole = read_rows(train("whole", *opts, "TEST.IMS_PER_BATCH", 26))
    folder = train("split", *opts, "SOLVER.ACCUMULATION_STEPS", 5)
    for one, other in zip(whole, read_rows(folder), strict=True):
        same = {name: value for name, value in one.items() if not name.startswith("time/")}
        assert {name: other[name] for name in same} == pytest.approx(same, rel=1e-4)
        assert one["loss"] == pytest.approx(one["loss/fit"] + one["loss/size"])
    assert whole[-1]["test_sentences/num_samples"] == 26


def evaluate(spec, outputs, targets):
    evaluator = build_component(EVALUATOR_REGISTRY, spec)
    evaluator.reset()
    for some_outputs, some_targets in zip(outputs.split(7), targets.split(7), strict=True):
        evaluator.process({"targets": some_targets}, some_outputs)
    return evaluator, evaluator.evaluate()


def test_gathered_metrics_agree_with_scikit_learn():
    outputs, targets = torch.rand(2, 30, generator=torch.Generator().manual_seed(0))
    _, metrics = evaluate("regression", outputs[:, None], targets)
    assert metrics["mse"] == pytest.approx(mean_squared_error(targets, outputs))
    assert metrics["median_ae"] == pytest.approx(median_absolute_error(targets, outputs))
    labels = (targets > 0.5).long()
    spec = {"NAME": "torchmetrics", "ARGS": {"metric": "AUROC", "options": {"task": "binary"}}}
    evaluator, metrics = evaluate(spec, outputs, labels)
    assert metrics == pytest.approx({"auroc": roc_auc_score(labels, outputs)})
    assert "auroc" not in evaluator.lower_is_better
    spec = {"NAME": "torchmetrics", "ARGS": {"metric": "MeanAbsoluteError"}}
    assert evaluate(spec, outputs, targets)[0].lower_is_better == ("meanabsoluteerror",)


@DATASET_REGISTRY.register(name="test_pairs")
def pairs():
    return [(torch.zeros(6), (float(index), 0.0)) for index in range(25)]


def test_tuples_of_targets_are_counted_by_sample(train):
    LOSS_REGISTRY.register(
        lambda outputs, targets: outputs.sum() * 0 + targets[0].mean(), name="test_first"
    )
    opts = ["DATASETS", "{TRAIN: test_pairs, TEST: test_pairs}", "MODEL.ARGS.num_classes", 1]
    row = read_rows(train("run", *opts, "LOSS", "test_first", "TEST.EVALUATORS", "[]"))[-1]
    assert (row["test_pairs/loss"], row["test_pairs/num_samples"]) == (12, 25)
