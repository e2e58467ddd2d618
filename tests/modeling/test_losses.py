import math

import pytest
import torch
import torch.nn.functional as F

from toolkit.modeling import LOSS_REGISTRY, dual_cutout_loss

WEIGHT = [0.5, 2.0, 1.0]


def loss(name, **args):
    return LOSS_REGISTRY.get(name)(**args)


def sample(*spatial):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(7, 3, *spatial, generator=generator)
    return logits, torch.randint(3, (7, *spatial), generator=generator)


@pytest.mark.parametrize("name_and_args", [("cross_entropy", {}), ("focal", {"gamma": 0})])
@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("spatial", [(), (4, 5)])
def test_equals_torch(name_and_args, weight, spatial):
    name, args = name_and_args
    logits, targets = sample(*spatial)
    targets[2] = 255
    settings = {"label_smoothing": 0.1, "ignore_index": 255}
    expected = F.cross_entropy(logits, targets, weight and torch.tensor(weight), **settings)
    criterion = loss(name, weight=weight, **settings, **args)
    torch.testing.assert_close(criterion(logits, targets), expected)
    torch.testing.assert_close(criterion(logits, targets.byte()), expected)


@pytest.mark.parametrize("name", ["cross_entropy", "focal", "mse", "l1"])
def test_one_hot_rows_equal_their_indices(name):
    logits, targets = sample()
    args = {} if name in ("mse", "l1") else {"weight": WEIGHT, "label_smoothing": 0.2}
    criterion = loss(name, **args)
    one_hot = F.one_hot(targets).float()
    torch.testing.assert_close(criterion(logits, one_hot), criterion(logits, targets))


@pytest.mark.parametrize("name", ["cross_entropy", "focal"])
def test_mixed_targets_mix_the_losses(name):
    logits, targets = sample()
    others, criterion = targets.roll(1), loss(name, label_smoothing=0.1)
    mixed = 0.3 * F.one_hot(targets) + 0.7 * F.one_hot(others)
    expected = 0.3 * criterion(logits, targets) + 0.7 * criterion(logits, others)
    torch.testing.assert_close(criterion(logits, mixed), expected)


def test_focal_by_hand():
    logits = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log()
    expected = -(0.2**2 * math.log(0.8) + 0.6**2 * math.log(0.4)) / 2
    assert loss("focal")(logits, torch.tensor([0, 1])).item() == pytest.approx(expected)


def test_focal_gradient_is_finite_when_certain():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    loss("focal", gamma=0.5)(logits, torch.tensor([0])).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", ["cross_entropy", "focal"])
@pytest.mark.parametrize("dual", [False, True])
def test_chunks_weighted_by_count_equal_the_whole(name, dual):
    logits, targets = sample(4)
    targets[:2] = targets[3, 1] = 255  # the first chunk holds nothing to learn from
    criterion = loss(name, weight=WEIGHT, ignore_index=255)

    def value(z, y):
        if dual:
            return sum(dual_cutout_loss(criterion, z, z.sin(), y, 0.1).values())
        return criterion(z, y)

    chunks = zip(logits.split([2, 1, 4]), targets.split([2, 1, 4]), strict=True)
    total = sum(value(z, y) * criterion.count(y) for z, y in chunks)
    torch.testing.assert_close(total / criterion.count(targets), value(logits, targets))


def test_dual_cutout_formula():
    first, targets = sample()
    second = first.cos()
    terms = dual_cutout_loss(loss("cross_entropy"), first, second, targets, alpha=0.1)
    plain = (F.cross_entropy(first, targets) + F.cross_entropy(second, targets)) / 2
    torch.testing.assert_close(terms["classification"], plain)
    torch.testing.assert_close(terms["consistency"], 0.1 * F.mse_loss(first, second))


def test_balanced_weights():
    criterion = loss("cross_entropy", weight="balanced", class_counts=[60, 20, 10])
    assert criterion.weight.tolist() == [0.5, 1.5, 3.0]


@pytest.mark.parametrize(("name", "expected"), [("mse", 2.0), ("l1", 1.0)])
def test_a_column_of_outputs_is_not_broadcast(name, expected):
    outputs, targets = torch.tensor([[1.0], [5.0]]), torch.tensor([1.0, 3.0])
    assert loss(name)(outputs, targets).item() == expected
    with pytest.raises(ValueError, match="cannot be compared"):
        loss(name)(torch.zeros(2, 2), targets)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"weight": [1, 2], "num_classes": 3}, "2 entries, but there are 3 classes"),
        ({"weight": [1, -1]}, "0 or more"),
        ({"weight": [1, float("nan")]}, "0 or more"),
        ({"weight": [1, float("inf")]}, "0 or more"),
        ({"weight": "inverse", "class_counts": [1, 2]}, "or 'balanced'"),
        ({"weight": "balanced"}, "needs class_counts"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(ValueError, match=message):
        loss("cross_entropy", **args)
