"""Encoding frames and captions into the U-Net's inputs, and decoding its outputs.

Pixels are uint8 (F, C, H, W). Latents are float32 (F, C, h, w), scaled for the U-Net. The encoders
are not submodules of the task: they are loaded on first use, and checkpoints do not hold them.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.data import find_files
from toolkit.modeling import hub
from toolkit.utils import UserError, digest, file_digest, require, seeding
from toolkit.utils.device import without_autocast

from .base import Base, diffusers, load_part, read_json, weight_files

GREY = 127.5
_MAX_WORDS = 8
_PIXELS_PER_PASS = 4 * 512 * 512  # bounds the VAE's memory, whatever the clip's length


class Codec:
    """The codec of a pixel model. It scales frames to [−1, 1] and gives each word a random code.

    Attributes:
        stride: The number of pixels that one latent covers along each side.
        colors: The number of channels in a frame.
        blanks: The results of `blank` so far, by the latents' size. A cache supplies its own, and
            `empty_text` too, so that training from it need not load the encoders.
    """

    stride = 1

    def __init__(self, base: Base, device: torch.device) -> None:
        self.colors = base.channels
        self.text_width = base.text_width
        self.device = device
        self.blanks: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def identity(self) -> dict[str, str]:
        """Texts that are equal for two codecs only if they produce the same encodings."""
        return {"base": f"pixels/{self.colors}/{self.text_width}"}

    def latent_size(self, size: Sequence[int], what: str) -> tuple[int, ...]:
        """Return the size of the latents of frames of `size`. A refusal calls the frames `what`."""
        if any(side % self.stride for side in size):
            raise UserError(f"The sides of {what} must be multiples of {self.stride}, not {size}.")
        return tuple(side // self.stride for side in size)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode frames, whose values are from 0 to 255, as latents."""
        return pixels.to(self.device) / 127.5 - 1

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents as frames, on the CPU."""
        return ((latents.float() + 1) * 127.5).round().clamp(0, 255).byte().cpu()

    def decode_clips(self, latents: Tensor) -> Tensor:
        """Return pixels (B, F, C, H, W) for latents in the U-Net's order, (B, C, F, h, w)."""
        return torch.stack(list(map(self.decode, latents.transpose(1, 2))))

    def blank(self, size: tuple[int, ...]) -> Tensor:
        """The latent (C, *size) of a grey frame, which is what a hidden hint looks like."""
        if size not in self.blanks:
            sides = (side * self.stride for side in size)
            self.blanks[size] = self.encode(torch.full((1, self.colors, *sides), GREY))[0]
        return self.blanks[size]

    @cached_property
    def empty_text(self) -> Tensor:
        """The states (tokens, width) of the empty caption."""
        return self.encode_text([""])[0]

    def encode_text(self, captions: Sequence[str]) -> Tensor:
        """Encode N captions as states (N, tokens, width)."""
        rows = []
        for caption in captions:
            words = (re.findall(r"\w+", caption.casefold()) + [""] * _MAX_WORDS)[:_MAX_WORDS]
            rows.append(torch.stack([_word_code(word, self.text_width) for word in words]))
        return torch.stack(rows).to(self.device, non_blocking=True)


@lru_cache(maxsize=4096)
def _word_code(word: str, width: int) -> Tensor:
    return torch.randn(width, generator=seeding.generator("word", word)) * bool(word)


class LatentCodec(Codec):
    """The codec of a latent model: the mean of its VAE, and its CLIP text encoder, in float32.

    Attributes:
        scale: The factor that turns the VAE's latents into the U-Net's.
        tokens: The number of tokens to which every caption is padded or truncated.
    """

    def __init__(self, base: Base, device: torch.device, folder: Path) -> None:
        super().__init__(base, device)
        self.folder = folder
        config = read_json(folder / "vae/config.json")
        self.colors = config.get("in_channels", 3)
        self.stride = 2 ** (len(config.get("block_out_channels", [64])) - 1)
        self.scale = config.get("scaling_factor", 0.18215)
        text = read_json(folder / "text_encoder/config.json")
        self.tokens = text.get("max_position_embeddings", 77)

    @cached_property
    def identity(self) -> dict[str, str]:
        folder = self.folder
        weights = weight_files(folder / "vae") + weight_files(folder / "text_encoder")
        configs = [f"{folder}/vae/config.json", f"{folder}/text_encoder/config.json"]
        configs += find_files(folder / "tokenizer")
        return {
            "base": digest(self.scale, *(bytes.fromhex(file_digest(path)) for path in weights)),
            "config or tokenizer": digest(*map(file_digest, configs)),
        }

    @cached_property
    def _vae(self) -> Any:
        return self._load(diffusers().AutoencoderKL, "vae")

    @cached_property
    def _text_parts(self) -> tuple[Any, Any]:
        library = require("transformers", extra="video")
        folder = self.folder / "tokenizer"
        # Given a folder with no vocabulary, transformers builds a tokenizer that knows no word.
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json or vocab.json. Download it again.")
        tokenizer = hub.load(library.CLIPTokenizer, folder.absolute())
        return tokenizer, self._load(library.CLIPTextModel, "text_encoder")

    def _load(self, model_class: object, part: str) -> Any:
        # Loading must not consume random numbers, because a resumed run loads at a different step
        # than an unbroken one.
        with seeding.isolated_rng():
            return load_part(model_class, self.folder / part).requires_grad_(False).to(self.device)

    def encode_text(self, captions: Sequence[str]) -> Tensor:
        tokenizer, encoder = self._text_parts
        ids = tokenizer(
            list(captions),
            padding="max_length",
            max_length=self.tokens,
            truncation=True,
            return_tensors="pt",
        ).input_ids
        with without_autocast(self.device):
            return encoder(ids.to(self.device, non_blocking=True)).last_hidden_state

    def encode(self, pixels: Tensor) -> Tensor:
        parts = _passes(super().encode(pixels), 1)
        with without_autocast(self.device):
            means = [self._vae.encode(part).latent_dist.mean for part in parts]
        return torch.cat(means) * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        pixels = []
        with without_autocast(self.device):
            for part in _passes(latents.float() / self.scale, self.stride):
                pixels.append(super().decode(self._vae.decode(part).sample))
        return torch.cat(pixels)


def _passes(frames: Tensor, stride: int) -> Sequence[Tensor]:
    return frames.split(max(_PIXELS_PER_PASS // (frames[0, 0].numel() * stride**2), 1))


def build_codec(base: Base, folder: str | Path, device: torch.device) -> Codec:
    """Return the codec of `base`, which was read from `folder`."""
    return Codec(base, device) if base.pixels else LatentCodec(base, device, Path(folder))
