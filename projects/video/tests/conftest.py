"""Tiny random models in the layout of Stable Diffusion, and small real video files."""

import json
import string

import numpy as np
import pytest
import torch

from toolkit.utils import seeding

av = pytest.importorskip("av")

TINY_UNET = {
    "sample_size": 64,
    "in_channels": 9,
    "block_out_channels": (32, 64),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": 4,
    "cross_attention_dim": 16,
}


@pytest.fixture(scope="session")
def make_unet():
    from diffusers import UNet2DConditionModel

    def make(seed=0, **changes):
        with seeding.isolated_rng(seed):
            return UNet2DConditionModel(**TINY_UNET | changes)

    return make


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory, make_unet):
    """An inpainting model whose VAE halves each side. Tests copy it before they change it."""
    from diffusers import AutoencoderKL, PNDMScheduler
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    folder = tmp_path_factory.mktemp("models") / "base"
    make_unet(block_out_channels=(8, 16), norm_num_groups=2).save_pretrained(folder / "unet")
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: i for i, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    words = tmp_path_factory.mktemp("words")
    (words / "vocab.json").write_text(json.dumps(vocab))
    (words / "merges.txt").write_text("#version: 0.2\n")
    CLIPTokenizer.from_pretrained(words, model_max_length=12).save_pretrained(folder / "tokenizer")
    text = CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        bos_token_id=0,
        eos_token_id=1,
    )
    with seeding.isolated_rng(1):
        CLIPTextModel(text).save_pretrained(folder / "text_encoder")
        AutoencoderKL(
            block_out_channels=(8, 8),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            norm_num_groups=2,
        ).save_pretrained(folder / "vae")
    PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        skip_prk_steps=True,
        steps_offset=1,
    ).save_pretrained(folder / "scheduler")
    index = {
        "_class_name": "StableDiffusionInpaintPipeline",
        "_diffusers_version": "0.6.0",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
        "feature_extractor": [None, None],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="session")
def codec(base_folder):
    from toolkit_video.base import Base
    from toolkit_video.codec import build_codec

    return build_codec(Base.read(base_folder), base_folder, torch.device("cpu"))


@pytest.fixture(scope="session")
def write_video():
    def write(path, frames=6, fps=10, first=0):
        """A 32×48 video whose frame i is all of the grey level `first` + 10·i."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w") as container:
            stream = container.add_stream("vp9" if path.suffix == ".webm" else "mpeg4", fps)
            stream.height, stream.width = 32, 48
            for index in range(frames):
                pixels = np.full((32, 48, 3), first + 10 * index, np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        return path

    return write


@pytest.fixture(scope="session")
def encode(base_folder):
    """Runs `toolkit video-encode` at 16×16, by default for the tiny base."""
    from toolkit_video.encode import main

    def encode(videos, cache, *flags):
        flags = flags or ["--base", base_folder]
        main([str(word) for word in (videos, cache, "--size", 16, "--device", "cpu", *flags)])

    return encode


@pytest.fixture(scope="session")
def cache(tmp_path_factory, encode, write_video):
    """Six captioned clips of six 16×16 frames."""
    root = tmp_path_factory.mktemp("data")
    for index, word in enumerate(["ant", "bee", "cat", "dog", "eel", "fox"]):
        write_video(root / "videos" / f"{word}.mp4", first=30 * index)
        (root / "videos" / f"{word}.txt").write_text(word)
    encode(root / "videos", root / "cache")
    return root / "cache"


@pytest.fixture
def make_diffusion(base_folder):
    """Makes the tiny base's diffusion, for clips of three frames and one step of DDIM."""
    from toolkit.config import load_config
    from toolkit_video.base import Base
    from toolkit_video.diffusion import Diffusion

    def make(*overrides, **schedule):
        keys = ["VIDEO.FRAMES", 3, "VIDEO.SAMPLE.STEPS", 1, "VIDEO.SAMPLE.GUIDANCE", 1]
        cfg = load_config("video/sd15", [*keys, "VIDEO.SAMPLE.SCHEDULER", "ddim", *overrides])
        base = Base.read(base_folder)
        return Diffusion(base._replace(scheduler=base.scheduler | schedule), cfg.VIDEO)

    return make


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
