"""A model built on the meta device gets the very weights of an ordinary build."""

import copy
import functools
import threading

import pytest
import torch
import torchvision
from torch import nn

from toolkit.checkpoint import load_weights
from toolkit.engine.parallel.meta_build import SMALLEST_DEFERRED, build_on_meta, shapes_only
from toolkit.engine.parallel.replay import computed, stored_source
from toolkit.modeling import count_macs
from toolkit.tasks.modes import chosen_modes
from toolkit.utils import UserError

WIDTH = 160


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Handmade(nn.Module):
    """Initialises itself in all the ways that `reset_parameters` knows nothing of."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(linear() for _ in range(9))
        weights = [layer.weight for layer in self.layers]
        self.token = nn.Parameter(torch.randn(WIDTH, WIDTH) * 0.02)
        self.table = nn.Embedding(WIDTH, WIDTH, padding_idx=3)
        self.head = linear()
        self.head.weight = self.table.weight
        nn.init.trunc_normal_(weights[0], std=0.5, a=-1, b=1)
        nn.init.orthogonal_(weights[1])
        nn.init.eye_(weights[2])
        weights[3].data[::2].zero_()
        weights[4].data = weights[4].data.T / weights[4].data.std()
        weights[5].data.normal_(generator=torch.Generator().manual_seed(5))
        with torch.no_grad():
            weights[6].copy_(weights[7])
            weights[7].mul_(2)
            scale = torch.ones(WIDTH)
            weights[8].mul_(scale)
            scale += 1
            weights[8][0, 0] = 5.0
            weights[8][1:3] = weights[8].new_tensor([3.0])
            weights[8].to(weights[8].device).cpu().add_(torch.ones(WIDTH).type_as(weights[8]))
        self.old_style = nn.utils.spectral_norm(linear())
        self.twin = copy.deepcopy(self.layers[0]).double()
        self.normed = nn.utils.parametrizations.weight_norm(linear())
        self.recurrent = nn.LSTM(WIDTH, WIDTH)
        mask = torch.ones(WIDTH, WIDTH, device=self.token.device).tril()
        self.register_buffer("mask", mask.view(1, WIDTH, WIDTH), persistent=False)
        self.register_buffer("projection", torch.randn(WIDTH, WIDTH), persistent=False)
        self.register_buffer("small", torch.rand(3))
        self.plain = [torch.rand(WIDTH, WIDTH)]


def probed():
    """A pass in `__init__`, to learn a size, also moves BatchNorm's statistics."""
    body = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Flatten())
    return body.append(nn.Linear(body(torch.rand(2, 64, 20, 20)).shape[1], 2))


def llama(kind="LlamaForCausalLM", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=200, num_hidden_layers=1, tie_word_embeddings=True, **sizes, **options
    )
    return getattr(transformers, kind)(config)


def vit():
    timm = pytest.importorskip("timm")
    return timm.create_model("vit_tiny_patch16_224", depth=2, drop_path_rate=0.1)


def both_ways(build):
    """Checks all values, and the random numbers that follow. Returns the deferred model."""
    torch.manual_seed(0)
    expected, following = build(), torch.rand(3)
    torch.manual_seed(0)
    model = build_on_meta(build)
    found = {name: computed(p) for name, p in model.named_parameters()}
    assert torch.equal(torch.rand(3), following)
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(found, dict(expected.named_parameters()), **exactly)
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(expected.named_buffers()), **exactly
    )
    torch.testing.assert_close(getattr(model, "plain", []), getattr(expected, "plain", []))
    return model


@pytest.mark.parametrize(
    "build", [Handmade, probed, llama, vit, torchvision.models.shufflenet_v2_x0_5]
)
def test_the_weights_are_those_of_an_ordinary_build(build, caplog):
    parameters = list(both_ways(build).parameters())
    assert not caplog.text
    assert {p.is_meta for p in parameters if p.numel() >= SMALLEST_DEFERRED} == {True}


def through_numpy():
    model = linear()
    model.weight.detach().numpy()[:] = 2
    return model


def through_numpy_if_it_can():
    try:
        return through_numpy()
    except Exception:
        return linear()


def by_a_list_of_rows():
    model = linear()
    model.weight.data[[1, 2]] = 0
    return model


def in_a_thread():
    model = linear()
    thread = threading.Thread(target=nn.init.orthogonal_, args=(model.weight,))
    thread.start()
    thread.join()
    return model


def from_a_lazy_layer():
    model = nn.LazyLinear(WIDTH)
    model(torch.zeros(1, WIDTH))
    return model


@pytest.mark.parametrize(
    "build",
    [through_numpy, through_numpy_if_it_can, by_a_list_of_rows, in_a_thread, from_a_lazy_layer],
)
def test_what_cannot_be_deferred_is_built_whole_and_says_so(build, caplog):
    assert not both_ways(build).weight.is_meta
    assert "cannot be built on the meta device" in caplog.text


@pytest.mark.parametrize("build", [linear, through_numpy])
def test_tensors_in_closures_and_caches_get_their_values(build):
    table = functools.cache(lambda: torch.ones(WIDTH, WIDTH).tril()[1:])

    def build_with_a_cache():
        table()
        return build()

    assert build_on_meta(build_with_a_cache).weight.is_meta == (build is linear)
    assert torch.equal(table(), torch.ones(WIDTH, WIDTH).tril()[1:])


def test_weights_from_elsewhere_are_reported(caplog):
    published = torch.empty(4200, 4200)

    def build():
        model = nn.Module()
        model.weight = nn.Parameter(published)
        return model

    build_on_meta(build)
    assert "Each rank holds 67 of the model's 67 MiB" in caplog.text


def test_a_momentum_copy_is_recognised_and_macs_are_counted():
    def build():
        task = nn.ModuleDict({"model": nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), linear())})
        task["copy"] = copy.deepcopy(task["model"]).requires_grad_(False)
        task.modes = chosen_modes(task)
        return task

    task = both_ways(build)
    assert task.modes["copy.1"] is True
    with shapes_only(task):
        assert count_macs(task["model"], torch.zeros(1, WIDTH, device="meta")) == 2 * WIDTH**2
    assert not task["model"][0].bias.is_meta


def loading(build, path, **options):
    def build_and_load():
        load_weights(model := build(), path, **options)
        return model

    return build_and_load


def test_stored_weights_stay_on_disk_and_a_new_head_is_initialised(tmp_path):
    def net(classes):
        return nn.Sequential(linear(), nn.Linear(WIDTH, classes))

    torch.save((source := net(200).half()).state_dict(), tmp_path / "w.pth")
    model = both_ways(loading(lambda: net(300), tmp_path / "w.pth", allow_new_head=True))
    assert torch.equal(stored_source(model[0].weight).read(slice(2, 5)), source[0].weight[2:5])
    assert stored_source(model[1].weight) is None
    with pytest.raises(UserError, match="do not fit"):
        build_on_meta(loading(lambda: net(300), tmp_path / "w.pth"))


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaForTokenClassification", "LlamaModel"])
def test_a_transformers_folder_streams_in_under_any_head(kind, tmp_path, caplog):
    (source := llama()).save_pretrained(tmp_path, max_shard_size="200KB")
    model = build_on_meta(loading(lambda: llama(kind), tmp_path, allow_new_head=True))
    assert "holds all" not in caplog.text
    for name, weight in model.base_model.named_parameters():
        assert torch.equal(computed(weight), source.model.get_parameter(name))
        assert weight.ndim == 1 or stored_source(weight) is not None


def test_a_model_that_transformers_loads_is_right(tmp_path):
    llama().save_pretrained(tmp_path)
    kind = pytest.importorskip("transformers").AutoModelForSequenceClassification
    both_ways(lambda: kind.from_pretrained(tmp_path, num_labels=300))
