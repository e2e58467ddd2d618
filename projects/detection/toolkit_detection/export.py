"""`toolkit export` for detectors: ONNX, and transformers' own folders."""

import copy
import io
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from toolkit.modeling import hub
from toolkit.utils import RunError, UserError, file_io, require

from .models.from_transformers import TransformersDetector

if TYPE_CHECKING:
    from .task import DetectionTask

_TOLERANCE = 1e-3
# Rounding can reorder detections whose scores tie, and so change which are kept. Those that tie
# with the last are therefore excused, as is a share of the others.
_TIE = 1e-5
_MOST_DIFFERING = 0.2


class _Graph(nn.Module):
    """Detects the objects in one scaled image whose score is above a threshold."""

    def __init__(self, task: "DetectionTask") -> None:
        super().__init__()
        self.task = copy.deepcopy(task)

    def forward(self, image: Tensor, threshold: Tensor) -> dict[str, Tensor]:
        getattr(self.task.model, "roi_heads", self.task.model).score_thresh = threshold
        return self.task.run_model(image)


def write_onnx(task: "DetectionTask", path: Path) -> float:
    """Write a graph from one `image` (C, H, W), with values from 0 to 1, to its detections.

    The threshold on scores is an input only while the graph is checked. It is -1 then, since a
    trained detector finds nothing in noise, and a comparison of nothing would prove nothing.
    """
    onnx = require("onnx", extra="export")
    runtime = require("onnxruntime", extra="export")
    graph = _Graph(task).eval()
    side = task.limits[0]
    no_threshold = torch.tensor(-1.0)
    images = [_noise(task, side, side), _noise(task, side * 3 // 4, side * 5 // 4)]
    names = list(graph(images[0], no_threshold))
    file = io.BytesIO()
    try:
        # torchvision's detectors are written for the tracing exporter, and not for torch.export.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph,
                (images[0], no_threshold),
                file,  # type: ignore[arg-type]
                input_names=["image", "threshold"],
                output_names=names,
                dynamic_axes={"image": [1, 2]} | {name: [0] for name in names},
                opset_version=17,
                dynamo=False,
            )
        session = runtime.InferenceSession(file.getvalue())
        gaps = []
        for image in images:
            given = zip(session.get_inputs(), (image, no_threshold), strict=False)
            outputs = session.run(names, {entry.name: value.numpy() for entry, value in given})
            gaps.append(_gap(graph(image, no_threshold), outputs))
    except Exception as error:  # The exporter and the runtime have many types of error.
        reason = str(error).strip().partition("\n")[0][:300]
        raise RunError(
            f"Nothing was written, as ONNX cannot express this model: {reason}"
        ) from error
    model = onnx.load_from_string(file.getvalue())
    del model.graph.input[1:]
    threshold = torch.tensor(float(task.cfg.DETECTION.SCORE_THRESHOLD)).numpy()
    model.graph.initializer.append(onnx.numpy_helper.from_array(threshold, "threshold"))
    info = task.info | {"limits": task.limits}
    info.pop("blueprint", None)
    model.metadata_props.add(key="toolkit_info", value=json.dumps(info))
    file_io.write_bytes(path, model.SerializeToString())
    return max(gaps)


def _noise(task: "DetectionTask", *size: int) -> Tensor:
    return torch.rand(task.spec.in_channels, *size, generator=torch.Generator().manual_seed(0))


def _gap(live: dict[str, Tensor], exported: list[Any]) -> float:
    """The largest relative difference between a live detection and the nearest exported one."""

    def rows(parts: Iterable[object]) -> Tensor:
        pairs = zip(map(torch.as_tensor, parts), live.values(), strict=True)
        return torch.cat([a[..., None].flatten(1) / b.abs().max().clamp(1) for a, b in pairs], 1)

    gaps = torch.cdist(rows(live.values()), rows(exported), torch.inf).amin(1)
    ours = live["scores"].numpy()
    theirs = exported[1]
    lowest = ours.min() + _TIE
    best_gap = abs(ours.max() - theirs.max())
    clear = max(sum(scores > lowest) for scores in (ours, theirs))
    differing = clear - sum(gaps[ours > lowest] <= _TOLERANCE)
    if differing > _MOST_DIFFERING * len(ours) or not best_gap <= _TOLERANCE:
        raise ValueError("the graph's detections differ from the checkpoint's")
    return float(max([best_gap, *gaps[gaps <= _TOLERANCE]]))


def write_transformers(task: "DetectionTask", path: Path) -> float:
    """Write a folder for `from_pretrained`, whose image processor scales as the task does."""
    model = task.model
    if not isinstance(model, TransformersDetector):
        raise UserError("--format transformers is for MODEL.NAME hf_detector. Use --format onnx.")
    names = ("height", "width") if model.fixed_size else ("shortest_edge", "longest_edge")
    size = dict(zip(names, model.fixed_size or task.limits, strict=True))
    mean, std = (each.flatten().expand(3).tolist() for each in model.batching.buffers())
    processor = dict(
        model.processor,
        do_resize=True,
        size=size,
        do_normalize=True,
        image_mean=mean,
        image_std=std,
    )
    pixels = _noise(task, *(model.fixed_size or (128, 128)))[None]
    with file_io.new_folder(path) as folder, hub.quiet():
        model.detector.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
        reloaded, _ = hub.load_model(model.loader, folder)
        live, found = (each(pixels)[:2] for each in (model.detector, reloaded))
        gap = max(a.dist(b, torch.inf).item() for a, b in zip(live, found, strict=True))
        if not gap <= _TOLERANCE:
            raise RunError(
                f"The exported model's outputs are off by {gap:.2g}. Nothing was written."
            )
    return gap
