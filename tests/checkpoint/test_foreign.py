"""Weights as other libraries write them, and parts of checkpoints."""

import argparse
import logging

import pytest
import safetensors.torch
import timm
import torch
import transformers
from torch import nn

from toolkit.checkpoint import load_weights
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError

BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=11, n_positions=9, n_embd=8, n_layer=1, n_head=2)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=11, **BERT)),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, **BERT)
    ),
}


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", ["folder", "shards", "file", "save_model"])
def test_what_transformers_and_safetensors_write(tmp_path, name, form):
    saved, model = MODELS[name](), MODELS[name]()
    if form == "save_model":
        safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    else:
        saved.save_pretrained(tmp_path, max_shard_size="1KB" if form == "shards" else "1GB")
    load_weights(
        model, tmp_path if form in ("folder", "shards") else tmp_path / "model.safetensors"
    )
    same(model, saved)


def test_another_tasks_model_gives_its_base_and_the_rest_is_reported(tmp_path, caplog):
    caplog.set_level("INFO")
    (saved := MODELS["bert"]()).save_pretrained(tmp_path)
    model = transformers.BertForSequenceClassification(saved.config)
    with pytest.raises(UserError, match="do not fit"):
        load_weights(model, tmp_path)
    load_weights(model, tmp_path, allow_new_head=True)
    same(model.bert.encoder, saved.bert.encoder)
    assert all(
        name in caplog.text for name in ("classifier.weight", "pooler.dense", "cls.predictions")
    )
    base = transformers.BertModel(saved.config, add_pooling_layer=False)
    load_weights(base, tmp_path, allow_new_head=True)
    same(base, saved.bert)
    deeper = transformers.BertModel(
        transformers.BertConfig(vocab_size=11, **BERT | {"num_hidden_layers": 2})
    )
    with pytest.raises(UserError, match="missing"):
        load_weights(deeper, tmp_path, allow_new_head=True)


def test_what_timm_writes(tmp_path):
    raw, averaged, model = (timm.create_model("test_resnet") for _ in range(3))
    state = {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}
    torch.save(state | {"args": argparse.Namespace(lr=0.1), "epoch": 3}, tmp_path / "last.pth.tar")
    for kind, expected in ("auto", averaged), ("raw", raw):
        load_weights(model, tmp_path / "last.pth.tar", kind)
        same(model, expected)
    timm.models._hub.save_for_hf(averaged, tmp_path / "hub", safe_serialization=True)
    load_weights(model, tmp_path / "hub")
    same(model, averaged)


def test_any_part_goes_into_any_part(train, toy_cfg, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    source = train("first", "EMA.ENABLED", False) / "model_final.pth"
    opts = ["MODEL.WEIGHTS", source, "MODEL.WEIGHTS_FROM", "body.4", "MODEL.WEIGHTS_INTO", "rare"]
    model = DefaultTrainer(toy_cfg("second", *opts, "MODEL.ARGS.branch", True)).model
    assert torch.equal(model.rare.weight, torch.load(source)["model"]["body.4.weight"])
    assert "and not: body (7 tensors), out (2 tensors)" in caplog.text
    assert "keep their initial values" in caplog.text

    layer, teacher = nn.Linear(2, 2), nn.ModuleDict({"backbone": nn.Linear(2, 2)})
    wrapped = {f"module.{name}": value for name, value in teacher.state_dict().items()}
    torch.save({"student": {}, "teacher": wrapped}, tmp_path / "dino.pth")
    load_weights(layer, tmp_path / "dino.pth", part="teacher.backbone")
    same(layer, teacher.backbone)
    with pytest.raises(UserError, match=r"Did you mean teacher\.backbone"):
        load_weights(layer, tmp_path / "dino.pth", part="teacher.bakbone")
