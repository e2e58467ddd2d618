"""Each loss, with its gradient and its memory, against lightly's."""

import itertools
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from toolkit_self_supervised import Queue, RunningMean, collapse
from toolkit_self_supervised.methods.byol import squared_distance
from toolkit_self_supervised.methods.dino import cross_entropy
from toolkit_self_supervised.methods.moco import info_nce
from toolkit_self_supervised.methods.simclr import nt_xent

ROWS = range(6)


@pytest.fixture(scope="module")
def lightly():
    return pytest.importorskip("lightly.loss")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def vectors(views):
    return torch.randn(views, len(ROWS), 5, requires_grad=True)


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)))


def over_pairs(loss, students, teachers):
    pairs = itertools.product(range(len(students)), range(len(teachers)))
    return torch.stack([loss(students[v], teachers[w]) for v, w in pairs if v != w]).mean()


def test_simclr(lightly):
    embeddings = vectors(2)
    assert_same(nt_xent(embeddings, ROWS, 0.2), lightly.NTXentLoss(0.2)(*embeddings), embeddings)


def test_simclr_takes_each_of_several_other_views_as_a_positive():
    embeddings = vectors(4)
    units = F.normalize(embeddings.flatten(0, 1))
    logits = units @ units.T / 0.3 - 1e4 * torch.eye(24)
    targets = (torch.eye(6).repeat(4, 4) - torch.eye(24)) / 3
    assert_same(nt_xent(embeddings, ROWS, 0.3), F.cross_entropy(logits, targets), embeddings)


def test_moco_and_its_queue(lightly):
    theirs, queue = lightly.NTXentLoss(0.2, memory_bank_size=(12, 5)), Queue(12, 5)
    for _ in range(3):  # enough to replace both queues' random beginnings, and to wrap around
        keys = vectors(1)[0].detach()
        theirs(vectors(1)[0], keys)
        queue.offer(ROWS, keys)
        queue.finish_step(trained=True)
    queries, keys, bank = vectors(3), vectors(2).detach(), theirs.memory_bank.bank.clone()

    def with_that_queue(query, key):
        theirs.memory_bank.bank.copy_(bank)
        return theirs(query, key)

    expected = over_pairs(with_that_queue, queries, keys)
    assert_same(info_nce(queries, keys, queue.value, 0.2), expected, queries)


def test_byol(lightly):
    predictions, targets = vectors(3), vectors(2).detach()
    expected = 2 + 2 * over_pairs(lightly.NegativeCosineSimilarity(), predictions, targets)
    assert_same(squared_distance(predictions, targets), expected, predictions)


def test_dino_and_its_centre(lightly):
    theirs, center = lightly.DINOLoss(5), RunningMean(5)
    for _ in range(3):
        student, teacher = vectors(4), vectors(2).detach() / 10 + torch.arange(5) / 20
        ours = cross_entropy(student / 0.1, (teacher - center.value) / 0.04)
        assert_same(ours, theirs(list(teacher), list(student)), student)
        center.offer(ROWS, teacher.mean(0))
        center.finish_step(trained=True)


def test_losses_keep_float32_under_autocast():
    embeddings = vectors(2).bfloat16()
    with torch.autocast("cpu"):
        found = nt_xent(embeddings, ROWS, 0.01)
    assert found.equal(nt_xent(embeddings.float(), ROWS, 0.01))


def test_a_queue_takes_each_chunk_once_and_nothing_from_a_skipped_step():
    queue, keys = Queue(4, 5), F.normalize(vectors(1)[0].detach())
    for rows in range(3), range(3, 6), range(3):  # an optimizer's closure repeats a chunk
        queue.offer(rows, keys[rows.start : rows.stop])
    queue.finish_step(trained=True)
    queue.offer(ROWS, keys * torch.nan)
    queue.finish_step(trained=False)
    torch.testing.assert_close(queue.value, keys[:4])


def test_spread_and_dimensions():
    axes = torch.eye(40)[:4]
    both_ways = collapse.measure(torch.cat([axes, -3 * axes]))
    assert both_ways == pytest.approx({"spread": 1, "dimensions": 4})
    assert collapse.measure(torch.zeros(8, 3)) == {"spread": 0, "dimensions": 0}
    on_a_line = collapse.measure(torch.randn(32, 1) * torch.randn(8))
    assert on_a_line["dimensions"] == pytest.approx(1)


@pytest.mark.parametrize("directions", [1, 8])
def test_outputs_that_vary_along_one_line_are_warned_of_as_a_collapse(directions, caplog):
    outputs = torch.randn(1, 32, directions) @ torch.eye(8)[:directions]
    watch = collapse.CollapseWatch()
    watch.trainer, watch.every = Mock(iter=9, max_iter=10), lambda period: True
    watch.trainer.task.outputs = {0: {"features": outputs, "embeddings": outputs}}
    watch.before_train()
    watch.after_step()
    assert ("they vary in only 1.0 dimensions" in caplog.text) == (directions == 1)
