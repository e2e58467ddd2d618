import itertools

import pytest
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from toolkit.config import build_component, get_cfg
from toolkit.data import SAMPLER_REGISTRY, BatchPlan, MapLoader, split
from toolkit.utils import UserError

BATCH = 8


def data(size=803):
    lengths = torch.randperm(size, generator=torch.Generator().manual_seed(1)) + 1
    dataset = TensorDataset(lengths)
    dataset.lengths, dataset.labels = lengths, (torch.arange(size) < size // 10).long()
    return dataset


def batches(dataset, count, start=0, world_size=1, **arguments):
    cfg = get_cfg()
    cfg.SOLVER.IMS_PER_BATCH = BATCH
    spec = {"NAME": "grouped", "ARGS": arguments}
    ranks = []
    for rank in range(world_size):
        sampler = build_component(SAMPLER_REGISTRY, spec, dataset=dataset, cfg=cfg)
        loader = MapLoader(dataset, BatchPlan(BATCH, rank=rank, world_size=world_size), sampler)
        ranks.append([job.indices for job in itertools.islice(loader.step_indices(start), count)])
    return torch.stack([torch.cat(parts) for parts in zip(*ranks, strict=True)])


def padding(lengths):
    return 1 - lengths.sum() / (lengths.amax(1).sum() * BATCH)


def test_an_epoch_has_each_sample_once_with_little_padding_and_in_no_order_of_length():
    dataset = data()
    epoch = batches(dataset, 100)
    assert len(epoch.unique()) == 800
    assert padding(dataset.lengths[epoch]) < 0.05
    assert padding(dataset.lengths[batches(dataset, 100, pool=1)]) > 0.35
    rises = dataset.lengths[epoch].amax(1).diff() > 0
    assert 0.35 < rises.float().mean() < 0.65


def test_the_order_depends_on_the_step_alone():
    whole = batches(data(), 130)
    assert torch.equal(batches(data(), 40, start=90, world_size=3), whole[90:])
    assert not torch.equal(whole[:30], whole[100:])


def test_a_small_dataset_gets_other_batches_each_epoch_and_no_sample_is_always_left_out():
    drawn = batches(data(67), 8 * 6)
    assert len(drawn.unique()) == 67
    assert len(drawn.sort(1).values.unique(dim=0)) == 8 * 6


def test_it_groups_what_another_sampler_draws():
    dataset = data()
    epoch = batches(dataset, 100, base="class_balanced")
    assert dataset.labels[epoch].float().mean() == pytest.approx(0.5, abs=0.06)
    assert padding(dataset.lengths[epoch]) < 0.05


def test_it_sees_through_joined_and_split_datasets():
    cfg = get_cfg()
    cfg.DATASETS.VAL_FRACTION = 0.25
    kept, _ = split(cfg, ConcatDataset([data(), data(400)]))
    lengths = torch.tensor([[kept[i][0] for i in row] for row in batches(kept, 100).tolist()])
    assert padding(lengths) < 0.06


def test_refusals_name_the_cause():
    with pytest.raises(UserError, match="attribute `aspect_ratios`"):
        batches(data(), 1, by="aspect_ratios")
    with pytest.raises(UserError, match="only 5 samples"):
        batches(data(5), 1)


def test_repeat_factors_follow_the_rarest_class_of_each_sample():
    class Sets(list):
        label_sets = ({"rare", "usual"}, {"scarce"}, {"scarce"}, set(), *[{"usual"}] * 16)

    draw = SAMPLER_REGISTRY.get("repeat_factor")(Sets(range(20)), threshold=0.45)
    epochs = [draw(torch.Generator().manual_seed(seed)) for seed in range(300)]
    counts = torch.stack([epoch.bincount(minlength=20) for epoch in epochs]).double()
    expected = [(0.45 * 20 / 1) ** 0.5, *[(0.45 * 20 / 2) ** 0.5] * 2, *[1] * 17]
    expected = [factor * 25 / sum(expected) for factor in expected]  # 24.2 samples, rounded up
    assert counts.mean(0).tolist() == pytest.approx(expected, abs=0.07)
    assert counts.min() == 1 and {len(epoch) for epoch in epochs} == {25}
    assert not torch.equal(epochs[0], epochs[1])
