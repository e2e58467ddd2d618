"""Extraction, and when its cache may and may not be used."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset

from toolkit.data import BatchPlan, ImageFiles, ImageSpec, ResidentImages, image_eval_batches
from toolkit.utils import UserError
from toolkit_knn.features import Extractor

PLAN, SPEC = BatchPlan(4, test_batch_size=8), ImageSpec((8, 8), 1, (0.0,), (1.0,))


def extractor(model, spec, pool, folder=None):
    return Extractor(model, spec, pool, lambda *data: image_eval_batches(*data, spec), folder)


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)
    return nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.fixture
def data():
    pixels = np.random.default_rng(0).integers(256, size=(20, 1, 8, 8), dtype=np.uint8)
    return ResidentImages(torch.from_numpy(pixels), torch.arange(20) % 2, ["a", "b"])


@pytest.fixture
def extracts(model, tmp_path):
    """Whether a new extractor has to run the model over the whole dataset."""

    def run(dataset, spec=SPEC, pool="max"):
        seen = []
        with model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0]))):
            extractor(model, spec, pool, tmp_path / "cache")(dataset, PLAN)
        return sum(seen) >= len(dataset)

    return run


def test_features_are_the_pooled_last_map_in_order(model, data):
    features, maps = extractor(model, SPEC, "max")(data, PLAN), model[:2](data.images / 255)
    torch.testing.assert_close(features.vectors, maps.amax((2, 3)))
    torch.testing.assert_close(features.embeddings, maps.mean((2, 3)))
    assert features.labels.equal(data.targets)


def test_cache_follows_the_backbone_but_not_the_head(model, data, extracts):
    assert extracts(data)
    model[-1].weight += 1
    assert not extracts(data)
    model[0].weight[0, 0, 0, 0] += 1e-4
    assert extracts(data)
    assert extracts(data, pool="avg")
    assert extracts(data, spec=ImageSpec((8, 8), 1, (0.0,), (1.001,)))
    model[1] = nn.Sigmoid()  # the same weights in other code
    assert extracts(data)
    assert not extracts(data)


@pytest.mark.parametrize("resident", [True, False])
def test_cache_follows_pixels_and_labels(data, extracts, resident):
    dataset = data if resident else Subset(data, range(20))
    assert [extracts(dataset), extracts(dataset)] == [True, False]
    data.images[19, 0, 0, 0] ^= 1
    assert extracts(dataset)
    data.targets[19] = 0
    assert extracts(dataset)


def test_a_trial_on_one_batch_does_not_hide_later_samples_from_the_cache(model, data):
    dataset, keys = Subset(data, range(20)), []
    for _ in range(2):
        extract = extractor(model, SPEC, "max")
        extract.key(dataset, dataclasses.replace(PLAN, max_test_samples=8))
        keys.append(extract.key(dataset, PLAN))
        data.images[19, 0, 0, 0] ^= 1
    assert keys[0] != keys[1]


def test_cache_follows_files(data, extracts, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(20)]
    for path, image in zip(paths, data.images, strict=True):
        Image.fromarray(image[0].numpy()).save(path)
    files = ImageFiles(paths, data.labels, data.classes)
    assert [extracts(files), extracts(files)] == [True, False]
    Image.new("L", (8, 8)).save(paths[-1])
    assert extracts(files)


def test_damaged_cache_is_replaced(data, extracts, tmp_path):
    extracts(data)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:300])
    assert [extracts(data), extracts(data)] == [True, False]


def test_unwritable_cache_is_only_a_warning(data, extracts, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way")
    assert extracts(data)
    assert "without the cache" in caplog.text


def test_features_that_are_not_finite_are_refused(model, data, extracts):
    model[0].bias[0] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        extracts(data)


@pytest.mark.parametrize("reads_memory", [False, True])
def test_channels_last_is_used_only_if_it_gives_the_same_features(reads_memory):
    class First(nn.Module):
        def forward(self, x):
            strides.append(x.stride(1))
            return x.as_strided(x.shape, (192, 64, 8, 1)) if reads_memory else x

    layers = nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    model, strides = nn.Sequential(First(), *layers).eval(), []
    images, spec = torch.rand(6, 3, 8, 8), ImageSpec((8, 8), 3, (0.0,) * 3, (1.0,) * 3)
    extract = Extractor(model, spec, "max", lambda *_: [(images, torch.zeros(6))], None, True)
    with torch.no_grad():
        embeddings = extract(images, PLAN).embeddings
        assert (strides[-1] == 1) is not reads_memory
        torch.testing.assert_close(embeddings, model[:4](images))
