"""Evaluation's memory does not grow with the samples, and large results cross between ranks."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

_SCRIPT = """
import resource, sys
import numpy as np, torch
from toolkit.engine import launch
from toolkit.evaluation import ClassificationEvaluator, GatheringEvaluator
from toolkit.evaluation.adapters import TorchMetricsEvaluator
from toolkit.utils import comm

class Hits(GatheringEvaluator):
    def select(self, inputs, outputs):
        return (outputs.argmax(1) == inputs[1],)
    def compute(self, hits):
        return {"accuracy": hits.double().mean().item()}

def batch(number, classes):
    generator = torch.Generator().manual_seed(number)
    logits = torch.rand(256, classes, generator=generator)
    return (None, torch.where(logits[:, 0] < 0.5, logits.argmax(1), 0)), logits

def peak_after(evaluator, batches, classes):
    evaluator.reset()
    for number in comm.shard(batches):
        evaluator.process(*batch(number, classes))
    accuracy = evaluator.evaluate()["accuracy"]
    assert 0.45 < accuracy < 0.55, accuracy
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

def main(folder):
    top1 = TorchMetricsEvaluator("Accuracy", {"task": "multiclass", "num_classes": 1000})
    for evaluator, batches, classes in [
        (ClassificationEvaluator(1000, output_dir=folder), 160, 1000),
        (top1, 160, 1000),
        (Hits(), 40, 10_000),
        (ClassificationEvaluator(10_000), 40, 10_000),
    ]:
        few, many = (peak_after(evaluator, n, classes) for n in (batches // 8, batches))
        assert many - few < 70, (evaluator, few, many)  # MiB, where the logits take 156 or 390
    if comm.is_main_process():
        stored = np.load(f"{folder}/logits.npz")["logits"].reshape(160, 256, 1000)
        assert all((stored[n] == batch(n, 1000)[1].numpy()).all() for n in range(0, 160, 7))

launch(main, 2, args=(sys.argv[1],), start_method="fork")
"""


def test_eight_times_the_samples_take_no_more_memory_on_two_ranks(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", _SCRIPT, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
