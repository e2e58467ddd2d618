import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from toolkit.utils import UserError
from toolkit_video.base import Base, load_unet, save_folder
from toolkit_video.codec import build_codec

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(base_folder, tmp_path):
    return shutil.copytree(base_folder, tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "unet/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_inflated_folder_loads_as_it_was_saved(base_folder, tmp_path):
    model = load_unet(base_folder)
    for tensor in model.split_state()[1].values():
        tensor.normal_()
    save_folder(tmp_path / "new", model, Base.read(base_folder), base_folder)
    loaded = load_unet(tmp_path / "new")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(UserError, match="not an empty folder"):
        save_folder(tmp_path / "new", model, Base.read(base_folder), base_folder)


def test_deflating_gives_the_original_back(base_folder, tmp_path):
    new = tmp_path / "new"
    save_folder(new, load_unet(base_folder), Base.read(base_folder), base_folder, temporal=False)
    assert not (new / "unet/temporal.safetensors").exists()
    original = load_file(base_folder / WEIGHTS)
    torch.testing.assert_close(load_file(new / WEIGHTS), original, atol=0, rtol=0)


@pytest.mark.slow
def test_diffusers_opens_an_inflated_folder_as_its_2d_pipeline(base_folder, tmp_path):
    from diffusers import DiffusionPipeline

    save_folder(tmp_path / "new", load_unet(base_folder), Base.read(base_folder), base_folder)
    unet = DiffusionPipeline.from_pretrained(tmp_path / "new").unet
    torch.testing.assert_close(dict(unet.state_dict()), load_file(base_folder / WEIGHTS))


@pytest.mark.parametrize("name", ["model.bin", "model.fp16.safetensors"])
def test_other_stored_forms_load_as_float32(folder, name):
    state = {key: tensor.half() for key, tensor in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    save = torch.save if name.endswith(".bin") else save_file
    save(state, folder / f"unet/diffusion_pytorch_{name}")
    expected = {key: tensor.float() for key, tensor in state.items()}
    torch.testing.assert_close(load_unet(folder).split_state()[0], expected, atol=0, rtol=0)


def test_a_pickle_that_would_run_code_is_refused(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / WEIGHTS).unlink()
    torch.save({"conv_in.weight": Payload()}, folder / "unet/diffusion_pytorch_model.bin")
    with pytest.raises(UserError, match="cannot load"):
        load_unet(folder)
    assert not (tmp_path / "ran").exists()


def test_damaged_weights_are_refused(folder):
    save_file({"other": torch.zeros(1)}, folder / "unet/temporal.safetensors")
    with pytest.raises(UserError, match="made for another U-Net"):
        load_unet(folder)
    state = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    del state["conv_out.bias"]
    save_file(state, folder / WEIGHTS)
    with pytest.raises(UserError, match=r"lacks 1 tensors.*conv_out\.bias"):
        load_unet(folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])
    with pytest.raises(UserError, match="cannot load"):
        load_unet(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"addition_embed_type": "text_time"},
        {"in_channels": 8},
        {"_class_name": "UNet2DModel"},
        {"down_block_types": ["DownBlock2D", "SimpleCrossAttnDownBlock2D"]},
    ],
)
def test_unsupported_layouts_are_named(folder, changes):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=f"config.json: {next(iter(changes))} is"):
        Base.read(folder)


def test_missing_parts_are_named(folder):
    for name in "tokenizer.json", "vocab.json":  # transformers 5 writes the first, 4 the second
        (folder / "tokenizer" / name).unlink(missing_ok=True)
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        build_codec(Base.read(folder), folder, "cpu").encode_text(["cat"])
    shutil.rmtree(folder / "vae")
    with pytest.raises(UserError, match="lacks vae/"):
        Base.read(folder)
