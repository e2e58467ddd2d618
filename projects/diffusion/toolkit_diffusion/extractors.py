"""The networks whose features FID and KID compare. Scores from two of them are not comparable."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.checkpoint import read_checkpoint
from toolkit.config import Count
from toolkit.data import ImageSpec
from toolkit.engine import load_task
from toolkit.modeling import forward_features
from toolkit.utils import Registry, UserError, require

from .encoders import ImageEncoder

EXTRACTOR_REGISTRY = Registry("feature extractor")
"""The choices for `FID.EXTRACTOR`. Entries are subclasses of `Extractor`."""


class Extractor(nn.Module):
    """The base class of the networks whose features FID and KID compare.

    A subclass sets `name` and implements `forward`, which maps uint8 images (B, C, H, W) to
    features (B, D).

    Attributes:
        name: The suffix of the metrics' names. It should show any setting that changes the
            features.
        classes: The class names of an extractor that implements `classify`. Otherwise it is empty.
    """

    name: str
    classes: Sequence[str] = ()

    def classify(self, images: Tensor) -> Tensor:
        """Map uint8 images (B, C, H, W) to indices (B,) into `classes`."""
        raise NotImplementedError


@EXTRACTOR_REGISTRY.register("inception")
class Inception(Extractor):
    """The Inception-v3 features of published FID scores, from torch-fidelity.

    Args:
        weights: The path of torch-fidelity's weights file. By default the file is downloaded.

    Raises:
        UserError: If the file cannot be downloaded, or is not torch-fidelity's.
    """

    name = "inception"

    def __init__(self, weights: Path | None = None) -> None:
        super().__init__()
        library = require("torch_fidelity.feature_extractor_inceptionv3", extra="diffusion")
        source = weights or library.URL_INCEPTION_V3
        try:
            # torch-fidelity would unpickle the file without restrictions, which could run code. It
            # therefore gets a copy that holds only the tensors.
            tensors = io.BytesIO()
            torch.save(read_checkpoint(source), tensors)
            tensors.seek(0)
            self.network = library.FeatureExtractorInceptionV3(self.name, ["2048"], tensors)
        except (UserError, RuntimeError) as error:
            raise UserError(
                f"{source} is missing or not torch-fidelity's Inception file: {error!s:.300} "
                "Set FID.EXTRACTOR.ARGS.weights, or choose another FID.EXTRACTOR, such as dinov2."
            ) from None

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.expand(-1, 3, -1, -1))[0]


@EXTRACTOR_REGISTRY.register("dinov2")
class ClassToken(Extractor):
    """The class token of DINOv2, or of another pretrained vision transformer.

    Args:
        model: A Hugging Face model's name or folder.
        size: Images are stretched to a square with this side, in pixels.

    Raises:
        UserError: If the model cannot be loaded.
        ValueError: If the model is not a vision transformer, or if `size` is not a multiple of its
            patch size.
    """

    def __init__(self, model: str = "facebook/dinov2-small", size: Count = 224) -> None:
        super().__init__()
        self.name = Path(model).name + ("" if size == 224 else f"_{size}px")
        self.encoder = ImageEncoder(model, size)
        self.network = self.encoder.network  # Cached statistics are keyed by these weights.

    def forward(self, images: Tensor) -> Tensor:
        tokens, _ = self.encoder({"source": images / 127.5 - 1}, images.device)
        return tokens[:, 0]


@EXTRACTOR_REGISTRY.register("classifier")
class Classifier(Extractor):
    """The features that enter the head of a classifier trained with this toolkit.

    If the classifier knows the generator's classes, the results also include `class_accuracy`.

    Args:
        checkpoint: The classifier's checkpoint.

    Raises:
        ValueError: If the checkpoint does not exist or does not hold a classifier.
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
        self.network = task.model
        self.classes = task.info["classes"]
        self.spec = ImageSpec.from_info(task.info)

    def forward(self, images: Tensor) -> Tensor:
        return forward_features(self.network, self._prepare(images)).embedding

    def classify(self, images: Tensor) -> Tensor:
        return self.network(self._prepare(images)).argmax(dim=1)

    def _prepare(self, images: Tensor) -> Tensor:
        return self.spec.normalize(self.spec.fit(images)).contiguous()


@EXTRACTOR_REGISTRY.register("pixels")
class Pixels(Extractor):
    """The image's own pixels after shrinking it, which are crude features but need no download.

    Args:
        size: The image is averaged down to a square with this side, in pixels.

    Raises:
        ValueError: If `size` is not from 1 to 32.
    """

    def __init__(self, size: int = 7) -> None:
        super().__init__()
        if not 1 <= size <= 32:
            raise ValueError(f"size must be from 1 to 32, got {size}")
        self.name = f"pixels{size}"
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images / 255, self.size).flatten(1)
