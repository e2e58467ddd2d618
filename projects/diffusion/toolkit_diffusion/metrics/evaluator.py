"""FID, KID and class accuracy of generated images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toolkit.evaluation import Evaluator
from toolkit.utils import comm

from ..data import Batch
from ..pictures import to_uint8
from .distances import Statistics, frechet_distance, kernel_distance
from .extractors import Extractor
from .reference import extract, gather_rows


class FidEvaluator(Evaluator):
    """Computes FID, KID and class accuracy of generated images.

    Args:
        extractor: The network whose features are compared.
        reference: Returns the real images' statistics. It is called on all ranks.
        classes: The generator's class names. If the extractor knows them all, it also classifies
            each sample, and the results include `class_accuracy`.
    """

    def __init__(
        self, extractor: Extractor, reference: Callable[[], Statistics], classes: Sequence[str] = ()
    ) -> None:
        self.extractor, self.reference = extractor, reference
        self.best_metric = f"fid_{extractor.name}"
        self.lower_is_better = (self.best_metric, f"kid_{extractor.name}")
        known = list(extractor.classes)
        judged = classes and set(classes) <= set(known)
        self._numbers = torch.tensor([known.index(name) for name in classes]) if judged else None

    def reset(self) -> None:
        """Forget the samples that were processed so far."""
        self._features: list[Tensor] = []
        self._hits: list[Tensor] = []

    def process(self, inputs: Batch, outputs: Tensor) -> None:
        """Add a batch, given its conditions and its samples (B, C, H, W) in [-1, 1]."""
        pixels = to_uint8(outputs)
        self._features.append(extract(self.extractor, pixels))
        if self._numbers is not None:
            with torch.autocast(pixels.device.type, enabled=False):
                seen = self.extractor.classify(pixels).cpu()
            self._hits.append(seen == self._numbers[inputs["label"].cpu()])

    def evaluate(self) -> dict[str, float]:
        """Return the metrics over all ranks' samples. Every rank must call this.

        The metrics are `fid_<extractor>` and `num_samples`. If the reference has its features, they
        also include `kid_<extractor>` and `num_reference`.
        """
        features, real = gather_rows(self._features), self.reference()
        hits = None if self._numbers is None else gather_rows(self._hits)
        return comm.broadcast(self._score(features, real, hits) if comm.is_main_process() else {})

    def _score(self, features: Tensor, real: Statistics, hits: Tensor | None) -> dict[str, float]:
        fid, kid = self.lower_is_better
        results = {fid: frechet_distance(Statistics.of(features), real)}
        if real.features is not None:
            results[kid] = kernel_distance(features, real.features)
        if hits is not None:
            results["class_accuracy"] = hits.double().mean().item()
        results["num_samples"] = len(features)
        if real.features is not None:
            results["num_reference"] = len(real.features)
        return results
