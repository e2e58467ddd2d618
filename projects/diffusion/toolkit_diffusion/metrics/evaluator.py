"""FID, KID and class accuracy of generated images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toolkit.evaluation import GatheringEvaluator
from toolkit.utils import comm
from toolkit.utils.device import without_autocast

from ..data import Batch
from ..pictures import to_uint8
from .distances import Statistics, frechet_distance, kernel_distance
from .extractors import Extractor
from .reference import extract


class FidEvaluator(GatheringEvaluator):
    """Computes FID, KID and class accuracy of generated images.

    Args:
        extractor: The network whose features are compared.
        reference: Returns the real images' statistics. It is called on all ranks.
        classes: The generator's class names. If the extractor knows them all, it also classifies
            each sample, and the results include `class_accuracy`.
    """

    higher_is_better = ("class_accuracy",)

    def __init__(
        self, extractor: Extractor, reference: Callable[[], Statistics], classes: Sequence[str] = ()
    ) -> None:
        self.extractor, self.reference = extractor, reference
        self.best_metric = f"fid_{extractor.name}"
        self.lower_is_better = (self.best_metric, f"kid_{extractor.name}")
        known = list(extractor.classes)
        judged = classes and set(classes) <= set(known)
        self._numbers = torch.tensor([known.index(name) for name in classes]) if judged else None

    def select(self, inputs: Batch, outputs: Tensor) -> tuple[Tensor, ...]:
        """Keep the features of samples (B, C, H, W), and whether each shows its class."""
        pixels = to_uint8(outputs)
        features = extract(self.extractor, pixels)
        if self._numbers is None:
            return (features,)
        with without_autocast(pixels.device):
            seen = self.extractor.classify(pixels).cpu()
        return features, seen == self._numbers[inputs["label"].cpu()]

    def compute(self, *columns: Tensor) -> dict[str, float]:
        """Return the metrics on rank 0. KID needs a reference that has its features."""
        (features, *hits), real = columns, self.reference()
        if not comm.is_main_process():
            return {}
        fid, kid = self.lower_is_better
        results = {fid: frechet_distance(Statistics.of(features), real)}
        counts = {"num_samples": len(features)}
        if real.features is not None:
            counts["num_reference"] = len(real.features)
            results[kid] = kernel_distance(features, real.features)
        if hits:
            results["class_accuracy"] = hits[0].double().mean().item()
        return results | counts
