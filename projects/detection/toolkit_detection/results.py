"""Objects and detections in the form of COCO's files."""

from collections.abc import Sequence
from typing import Any

from .geometry import Objects

Entry = dict[str, Any]


def coco_entries(image_id: int | str, objects: Objects, ids: Sequence[int | None]) -> list[Entry]:
    """A COCO result for each detection, or an annotation for each true object.

    `ids` holds the category id of each label.
    """
    columns = {
        key: objects[key].tolist()
        for key in ("boxes", "labels", "scores", "keypoints", "area", "iscrowd", "difficult")
        if key in objects
    }
    entries = []
    for row, (left, top, right, bottom) in enumerate(columns["boxes"]):
        bbox = [left, top, right - left, bottom - top]
        entry = {"image_id": image_id, "category_id": ids[columns["labels"][row]], "bbox": bbox}
        if "masks" in objects:
            entry["segmentation"] = objects["masks"][row]
        if "keypoints" in objects:
            points = columns["keypoints"][row]
            entry["keypoints"] = [round(value, 6) for point in points for value in point]
            entry["num_keypoints"] = sum(visibility > 0 for _, _, visibility in points)
        if "scores" in objects:
            entry["bbox"] = [round(value, 3) for value in bbox]
            entry["score"] = round(columns["scores"][row], 6)
        else:
            entry["area"] = columns["area"][row] if "area" in objects else bbox[2] * bbox[3]
            entry |= {flag: int(columns[flag][row]) for flag in ("iscrowd", "difficult")}
        entries.append(entry)
    return entries
