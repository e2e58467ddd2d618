"""Self-supervised checkpoints as MODEL.WEIGHTS, with all that their programs store beside them."""

import numpy as np
import pytest
import timm
import torch
from yacs.config import CfgNode

from toolkit.checkpoint import open_checkpoint
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError


@pytest.mark.parametrize("lazily", [False, True])
def test_configs_and_numpys_numbers_are_read_as_plain_values(tmp_path, lazily):
    config = CfgNode({"MODEL": {"TYPE": "swin"}})
    torch.save({"config": config, "lr": np.float64(0.1)}, path := tmp_path / "moby.pth")
    state = open_checkpoint(path, lazily)
    assert state == {"config": {"MODEL": {"TYPE": "swin"}}, "lr": 0.1}
    assert type(state["lr"]) is float
    for value in np.array([print]), np.float16(1):
        torch.save({"value": value}, path)
        with pytest.raises(UserError, match="Python objects"):
            open_checkpoint(path, lazily)


def test_a_run_gets_moco_v3s_normalisation_and_its_heads_checked(tmp_path):
    name, options = "vit_small_patch16_224", {"depth": 1, "mlp_ratio": 1}
    encoder = timm.create_model(name, img_size=32, num_classes=0, **options)
    weights = {f"module.base_encoder.{key}": value for key, value in encoder.state_dict().items()}
    torch.save({"state_dict": weights}, path := tmp_path / "moco.pth.tar")
    opts = ["MODEL", {"NAME": f"timm/{name}", "ARGS": {"pretrained": False, "options": options}}]
    opts += ["MODEL.WEIGHTS", path, "INPUT.SIZE", 32, "OUTPUT_DIR", tmp_path / "run"]
    for start in DefaultTrainer, DefaultTrainer.test:
        with pytest.raises(UserError, match="12 attention heads"):
            start(load_config("quickstart", opts))
    cfg = load_config("quickstart", [*opts, "MODEL.ARGS.options.num_heads", 12])
    task = DefaultTrainer(cfg).task
    assert task.model.pos_embed.equal(encoder.pos_embed)
    assert task.spec.mean == (0.485, 0.456, 0.406)  # timm's own weights of this name want 0.5
