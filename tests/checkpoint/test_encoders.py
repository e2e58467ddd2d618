"""Checkpoints of MoCo, SwAV, MoBY and DINO, rebuilt here around small networks."""

import argparse
import re

import pytest
import timm
import torch
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn
from torch import nn

from toolkit.checkpoint import load_weights
from toolkit.checkpoint.weights import trained_preprocessing
from toolkit.utils import UserError


def under(prefix, weights):
    weights = weights.state_dict() if isinstance(weights, nn.Module) else weights
    return {f"{prefix}.{name}": value for name, value in weights.items()}


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))


def moco(trained, other, query="encoder_q", key="encoder_k"):
    weights = {"module.queue": torch.ones(2, 2)}
    for name, encoder in (query, trained), (key, other):
        weights |= under(f"module.{name}", encoder) | under(f"module.{name}.fc", mlp())
    return {"epoch": 200, "state_dict": weights}


def moco_v3(trained, other):
    state = moco(trained, other, "base_encoder", "momentum_encoder")
    state["state_dict"] |= under("module.predictor", mlp())
    return state


def swav(trained, _):
    heads = under("projection_head", mlp()) | {"prototypes.weight": torch.ones(3, 2)}
    return under("module", trained.state_dict() | heads)


def moby(trained, other):
    heads = under("projector", mlp()) | under("projector_k", mlp()) | {"queue1": torch.ones(2)}
    return {"model": under("encoder", trained) | under("encoder_k", other) | heads}


def dino(trained, other):
    head = under("head.mlp", mlp()) | {"head.last_layer.weight_g": torch.ones(2, 1)}
    student, teacher = (under("backbone", each) | head for each in (trained, other))
    return {"student": under("module", student), "teacher": teacher, "args": argparse.Namespace()}


def resnet(num_classes=0):
    return timm.create_model("test_resnet", num_classes=num_classes)


def vit(**options):
    return timm.create_model("vit_small_patch16_224", img_size=32, depth=1, mlp_ratio=1, **options)


def saved(folder, state):
    torch.save(state, folder / "checkpoint.pth.tar")
    return folder / "checkpoint.pth.tar"


def holds(model, encoder):
    own = model.state_dict()
    return all(own[name].equal(value) for name, value in encoder.state_dict().items())


@pytest.mark.parametrize("method", [moco, moco_v3, swav, moby, dino])
def test_the_query_or_student_goes_into_any_model(tmp_path, method):
    trained = resnet()
    path = saved(tmp_path, state := method(trained, resnet()))
    classifier, detector = resnet(2), nn.ModuleDict({"body": resnet(), "boxes": mlp()})
    load_weights(classifier, path, allow_new_head=True)
    load_weights(detector, path, into="body")
    assert holds(classifier, trained) and holds(detector.body, trained)
    assert trained_preprocessing(state)["std"] == [0.229, 0.224, 0.225]
    with pytest.raises(UserError, match="missing: fc"):  # It has no classifier to be scored.
        load_weights(classifier, path)


@pytest.mark.parametrize("part", ["teacher", "teacher.backbone"])
def test_the_teacher_can_be_asked_for(tmp_path, part):
    model, teacher = resnet(), resnet()
    load_weights(model, saved(tmp_path, dino(resnet(), teacher)), part=part)
    assert holds(model, teacher)


def test_a_model_with_the_files_own_names_gets_all_of_it(tmp_path):
    for names in ("encoder_q", "encoder_k"), ("backbone", "projection_head"), ("encoder", "fc"):
        model, whole = (nn.ModuleDict({name: mlp() for name in names}) for _ in range(2))
        load_weights(model, saved(tmp_path, whole.state_dict()))
        assert holds(model, whole) and not trained_preprocessing(whole.state_dict())


def test_mobys_swin_is_renamed_as_timm_renames_it(tmp_path):
    sizes = {"img_size": 16, "embed_dim": 4, "depths": (1, 1, 1), "num_heads": (1, 1, 1)}
    model, trained = (SwinTransformer(**sizes, window_size=2, num_classes=0) for _ in range(2))
    original = {
        re.sub(r"\d(?=\.downsample)", lambda match: str(int(match[0]) - 1), name): value
        for name, value in trained.state_dict().items()
    } | {"layers.0.blocks.0.attn.relative_position_index": torch.zeros(4, 4)}
    trained.load_state_dict(checkpoint_filter_fn(original, trained))
    load_weights(model, saved(tmp_path, {"model": under("encoder", original)}))
    assert holds(model, trained)


def test_moco_v3s_vit_s_needs_its_twelve_heads(tmp_path, caplog):
    trained, six, twelve = (vit(num_classes=0, num_heads=count) for count in (12, 6, 12))
    path = saved(tmp_path, moco_v3(trained, trained) | {"arch": "vit_small"})
    for part in "", "base_encoder", "momentum_encoder":
        with pytest.raises(UserError, match=r"MODEL\.ARGS\.options\.num_heads 12"):
            load_weights(six, path, allow_new_head=True, part=part)
    load_weights(twelve, path)
    images = torch.randn(1, 3, 32, 32)
    assert twelve(images).equal(trained(images))
    load_weights(six, saved(tmp_path, dino(six, six)))
    load_weights(six, saved(tmp_path, six.state_dict()))
    assert not caplog.text.count("heads")
    load_weights(twelve, saved(tmp_path, dino(six, six)))
    assert "DINO's ViT-S, which has 6 attention heads" in caplog.text

    # Without its prefix, a file is known by MoCo v3's fixed positions.
    rows, columns = (
        each.reshape(4, 1) / 10_000 ** (torch.arange(96) / 96)
        for each in torch.meshgrid(torch.arange(2), torch.arange(2), indexing="ij")
    )
    trained.pos_embed.data[0, 1:] = torch.cat(
        [rows.sin(), rows.cos(), columns.sin(), columns.cos()], 1
    )
    load_weights(six, saved(tmp_path, {"model": trained.state_dict()}))
    assert "MoCo v3's ViT-S, which has 12 attention heads" in caplog.text
    with pytest.raises(UserError, match="12 attention heads"):
        load_weights(
            six, saved(tmp_path, {"arch": "vit_small", "state_dict": under("module", trained)})
        )
