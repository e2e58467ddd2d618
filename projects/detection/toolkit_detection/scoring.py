"""COCO's average precision by pycocotools, at a cost that does not grow with images × classes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from toolkit.utils import Metrics

from .results import Entry

_STANDARD_LIMIT = 100

EntriesByImage = Sequence[list[Entry]]
"""For each image, its objects as COCO entries."""


class _Scorer(COCOeval):
    """Adds Pascal VOC's rule: a detection that matches a `difficult` object does not count.

    Such an object is matched as a crowd is, by any number of detections. Its overlaps are the usual
    IoU, however, where a crowd would absorb every detection that lies inside it.
    """

    def evaluateImg(self, image: int, category: int, *limits: object) -> Entry:
        # pycocotools computes all overlaps of a category before it first calls this method.
        for truth in self.cocoGt.imgToAnns[image]:
            if truth["difficult"] and truth["category_id"] == category:
                truth.update(iscrowd=1, ignore=1)
        return super().evaluateImg(image, category, *limits)


def _index(images: EntriesByImage) -> COCO:
    """Index copies of the entries. Joined datasets may repeat an image's id, so places serve."""
    index = COCO()
    index.dataset = {
        "categories": [],
        "images": [{"id": place, "height": 0, "width": 0} for place in range(len(images))],
        "annotations": [
            {
                "area": entry["bbox"][2] * entry["bbox"][3],
                **entry,
                "image_id": place,
                "id": id(entry),
            }
            for place, entries in enumerate(images)
            for entry in entries
        ],
    }
    index.createIndex()
    return index


def score(
    truths: EntriesByImage,
    results: EntriesByImage,
    kind: str,
    names: dict[int, str],
    limit: int,
    sigmas: Sequence[float],
) -> tuple[Metrics, dict[int, int]]:
    """Score the detections of each image against its true objects.

    Each class is scored alone, on the images in which it is present or detected.

    Args:
        truths: the COCO annotations of each image.
        results: the COCO results of each image.
        kind: pycocotools' `bbox`, `segm` or `keypoints`.
        names: the class names by category id.
        limit: the most detections to score in an image. For keypoints, COCO's 100 means its 20.
        sigmas: the tolerance of each keypoint, or none for COCO's.

    Returns:
        The metrics, and the matches at an IoU of 0.5. The matches map the `id()` of each entry that
        counts to that of its partner, or to 0 if it has none.
    """
    true = _index(truths)
    found = _index(results)
    parts = defaultdict(list)
    matches: dict[int, int] = {}
    for category, name in names.items():
        scorer = _Scorer(true, found, kind)
        params = scorer.params
        params.catIds = [category]
        params.imgIds = true.catToImgs[category] + found.catToImgs[category]
        params.maxDets = params.maxDets[-1:] if limit == _STANDARD_LIMIT else [limit]
        if sigmas:
            params.kpt_oks_sigmas = np.array(sigmas)
        if not params.imgIds:
            continue
        scorer.evaluate()
        scorer.accumulate()
        # Each range of sizes has a precision for each IoU, which is -1 if it has no true object.
        overall, *by_size = scorer.eval["precision"].mean((1, 2, 4)).T
        values = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
        values.update(zip((f"AP{size[0]}" for size in params.areaRngLbl[1:]), by_size, strict=True))
        values |= {"AR": scorer.eval["recall"][:, 0, 0], f"AP/{name}": overall}
        for metric, value in values.items():
            parts[metric].append(value.mean())
        for image in scorer.evalImgs[: len(params.imgIds)]:
            for side, ignored in ("gt", image["gtIgnore"]), ("dt", image["dtIgnore"][0]):
                rows = zip(image[f"{side}Ids"], image[f"{side}Matches"][0], ignored, strict=True)
                matches |= {own: other for own, other, skip in rows if not skip}
    defined = {metric: [mean for mean in means if mean >= 0] for metric, means in parts.items()}
    return {metric: float(np.mean(means)) for metric, means in defined.items() if means}, matches
