"""The networks whose features FID and KID compare. Scores from two of them are not comparable."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.checkpoint import digest
from toolkit.data import ImageSpec
from toolkit.engine import load_task
from toolkit.modeling import forward_features
from toolkit.utils import Registry, UserError, file_io, require

from ..pretrained import VisionTransformer

EXTRACTOR_REGISTRY = Registry("feature extractor")
"""Subclasses of `Extractor`."""


class Extractor(nn.Module):
    """`forward` maps (B, C, H, W) uint8 images to (B, D) features.

    Attributes:
        name: goes into the metrics' names. Let it show any setting that changes the features.
        classes: if not empty, `classify` gives indices into it.
    """

    name: str
    classes: Sequence[str] = ()

    def classify(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def fingerprint(self) -> bytes:
        """Differs between extractors that give different features, for the cache."""
        return digest(self.name, str(self), *self.state_dict().values()).encode()


@EXTRACTOR_REGISTRY.register(name="inception")
class Inception(Extractor):
    """The Inception-v3 of published FID scores, from torch-fidelity. It downloads its `weights`."""

    name = "inception"

    def __init__(self, weights: Path | None = None) -> None:
        super().__init__()
        library = require("torch_fidelity.feature_extractor_inceptionv3", extra="diffusion")
        try:
            path = weights or file_io.local_path(library.URL_INCEPTION_V3)
        except UserError as error:
            raise UserError(
                f"{error} The key for it is FID.EXTRACTOR.ARGS.weights. Or choose another "
                "FID.EXTRACTOR, such as dinov2."
            ) from None
        try:
            # The library would unpickle the file freely, so it gets a copy of just the tensors.
            tensors = io.BytesIO()
            torch.save(torch.load(path, "cpu", weights_only=True), tensors)
            tensors.seek(0)
            self.network = library.FeatureExtractorInceptionV3(self.name, ["2048"], tensors)
        except Exception as error:  # torch.load raises almost any type on a damaged file
            reason = str(error).partition("\n")[0]
            raise UserError(f"{path} is not torch-fidelity's Inception file: {reason}") from None

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.expand(-1, 3, -1, -1))[0]


@EXTRACTOR_REGISTRY.register(name="dinov2")
class ClassToken(Extractor):
    """The class token of DINOv2, or of another pretrained vision transformer."""

    def __init__(self, model: str = "facebook/dinov2-small", size: int = 224) -> None:
        super().__init__()
        self.name = Path(model).name + ("" if size == 224 else f"_{size}px")
        self.network = VisionTransformer(model, size)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images / 127.5 - 1)[:, 0]


@EXTRACTOR_REGISTRY.register(name="classifier")
class Classifier(Extractor):
    """The input of the head of a classifier that this toolkit trained.

    If it knows the generator's classes, the results also have `class_accuracy`.
    """

    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        if not checkpoint.exists():
            raise ValueError(
                f"there is no checkpoint {checkpoint}. Train that classifier first, name another "
                "as the argument checkpoint, or choose another extractor"
            )
        task = load_task(checkpoint)
        if not hasattr(task, "predict") or "classes" not in task.info:
            raise ValueError(f"{checkpoint} holds a {task.cfg.TASK.NAME} task, not a classifier")
        self.name = task.cfg.MODEL.NAME.rpartition("/")[2].lower()
        self.network, self.classes = task.model, task.info["classes"]
        self.spec = ImageSpec.from_info(task.info)

    def extra_repr(self) -> str:
        return str(self.spec)

    def forward(self, images: Tensor) -> Tensor:
        return forward_features(self.network, self._prepare(images)).embedding

    def classify(self, images: Tensor) -> Tensor:
        return self.network(self._prepare(images)).argmax(dim=1)

    def _prepare(self, images: Tensor) -> Tensor:
        return self.spec.normalize(self.spec.fit(images)).contiguous()


@EXTRACTOR_REGISTRY.register(name="pixels")
class Pixels(Extractor):
    """The image averaged down to `size` pixels a side. It is crude, but needs no download."""

    def __init__(self, size: int = 7) -> None:
        super().__init__()
        if not 1 <= size <= 32:
            raise ValueError(f"size must be from 1 to 32, got {size}")
        self.name, self.size = f"pixels{size}", size

    def forward(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images / 255, self.size).flatten(1)
