"""The `DETECTION` keys."""

from toolkit.config import CfgNode


def add_config(cfg: CfgNode) -> None:
    """Add the `DETECTION` keys to a config. The toolkit calls this when it loads the plugin.

    Args:
        cfg: the config to extend in place.
    """
    cfg.DETECTION = CfgNode()
    define = cfg.DETECTION.define
    share = {"minimum": 0, "maximum": 1, "may_change": True}
    define("SCORE_THRESHOLD", 0.05, "Detections with a lower score are dropped.", **share)
    define(
        "NMS_THRESHOLD",
        0.5,
        "Two detections of one class count as the same object if their IoU is above this value.",
        **share,
    )
    define(
        "MAX_DETECTIONS",
        100,
        "The most detections that are kept and scored for each image. COCO's standard is 100.",
        minimum=1,
        may_change=True,
    )
    define(
        "DRAW_THRESHOLD",
        0.5,
        "Only detections with at least this score are drawn in pictures or printed.",
        situational=True,
        **share,
    )
    define(
        "TEST_SIZES",
        (),
        "Shorter sides in pixels at which to detect, merging the results. If empty, INPUT.SIZE.",
        int,
        minimum=1,
        may_change=True,
    )
    define(
        "KEYPOINT_FLIP",
        (),
        "For each keypoint, the index of its counterpart in a mirror image. If empty, it comes "
        "from the dataset: from YOLO's flip_idx, or from left and right in the keypoints' names.",
        int,
    )
    define(
        "KEYPOINT_SIGMAS",
        (),
        "The tolerance of keypoint AP relative to an object's size: one for all keypoints, or one "
        "for each. If empty, COCO's for its 17 keypoints of a person, which are 0.025 to 0.107.",
        float,
        minimum=1e-6,
        may_change=True,
    )
