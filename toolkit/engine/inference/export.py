"""Writing a task's model in a portable format, checked against the live model."""

import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor, nn

from toolkit.config.components import look_up
from toolkit.tasks import Task
from toolkit.utils import Registry, RunError, UserError, file_io, require, tensors_in

EXPORT_REGISTRY = Registry("export format")
"""Functions `(task, path, /)` that write a file or a folder for `toolkit export --format NAME`.

The task is on the CPU and in eval mode, and gradients are off. A function that reloads its output
to check it returns the largest absolute difference from the live model. Any other returns None.
"""

TOLERANCE = 1e-3

_TRACED_BATCH = 2  # torch.export would treat a batch size of 1 as a constant.
_CHECKED_BATCHES = (1, 5)
_LOCATION = re.compile(r"(\w+:/|hf/|~)?(/[^/\n]+){2,}/?")
# The name of a class is kept even if it looks like a path, as Open Images' /m/01g317 does.
_LABELS = ("classes", "targets")


def export_task(task: Task, path: Path, format: str = "") -> float | None:
    """Write `task`, which must be on the CPU and in eval mode, to `path`.

    Args:
        task: the task to export.
        path: the file or folder to write.
        format: an entry of `EXPORT_REGISTRY`. The default is the one that `path`'s suffix names.

    Returns:
        The largest difference between the exported and the live model, or None if the format does
            not check that.
    """
    format = format or path.suffix.removeprefix(".").lower()
    write = task.exporters().get(format) or look_up(EXPORT_REGISTRY, format, "--format")
    with torch.no_grad():
        return write(task, path)


@EXPORT_REGISTRY.register("safetensors")
def write_safetensors(task: Task, path: Path, /) -> float:
    """Writes the weights of `task.model`, without its code.

    The task's `info` is stored as JSON in the file's metadata, under `toolkit_info`.

    Raises:
        UserError: if safetensors is not installed, or the state dict holds anything but tensors.
    """
    library = require("safetensors.torch", extra="export")
    state = task.model.state_dict()
    for name, value in state.items():
        if not torch.is_tensor(value):
            raise UserError(f"safetensors holds only tensors, and {name} is not. Use --format pt2.")
        # safetensors accepts neither channels-last tensors nor tensors that share memory.
        state[name] = value.clone(memory_format=torch.contiguous_format)
    data = library.save(state, {"format": "pt"} | _metadata(task))
    for name, tensor in library.load(data).items():
        if not torch.equal(state[name], tensor):
            raise RunError(f"The exported {name} differs from the model's. Nothing was written.")
    file_io.write_bytes(path, data)
    return 0.0


@EXPORT_REGISTRY.register("pt2")
def write_pt2(task: Task, path: Path, /) -> float:
    """Writes a `torch.export` program that takes any batch size.

    The program computes `task.predict` if the task has that method, and otherwise `task.model`. Its
    inputs are shaped like `task.example_inputs()`. The task's `info` is stored as JSON in the extra
    file `toolkit_info`.

    Raises:
        UserError: if the task has no example inputs.
        RunError: if the model cannot be traced, or the reloaded program disagrees with it.
    """
    graph = _Graph(task)
    file = io.BytesIO()
    # Like safetensors, a saved program needs its weights in the contiguous layout.
    program = graph.to(memory_format=torch.contiguous_format).trace()
    with _exporting("torch.export"):
        torch.export.save(program, file, extra_files=_metadata(task))
        data = file.getvalue()
        reloaded = torch.export.load(io.BytesIO(data)).module()
    return graph.write_if_equal(reloaded, data, path)


@EXPORT_REGISTRY.register("onnx")
def write_onnx(task: Task, path: Path, /) -> float:
    """Writes an ONNX graph that takes any batch size.

    The graph computes `task.predict` if the task has that method, and otherwise `task.model`. Its
    input is named `input` (or `input_0`, `input_1` and so on) and its first output `output`. The
    task's `info` is stored as JSON in the metadata, under `toolkit_info`.

    Raises:
        UserError: if the `export` extra is not installed, the task has no example inputs, or the
            weights take 2 GiB or more.
        RunError: if the model cannot be converted, or the reloaded graph disagrees with it.
    """
    require("onnxscript", extra="export")
    runtime = require("onnxruntime", extra="export")
    if sum(tensor.nbytes for tensor in task.model.parameters()) >= 2**31:
        raise UserError("One ONNX file holds at most 2 GiB of weights. Use --format pt2.")
    graph = _Graph(task)
    count = len(graph.example)
    program = graph.trace()
    names = ["input"] if count == 1 else [f"input_{index}" for index in range(count)]
    with _exporting("ONNX"):
        converted: Any = torch.onnx.export(
            program,
            input_names=names,
            output_names=["output"],
            dynamic_shapes=(({0: "batch"},) * count,),
            verbose=False,
        )
        converted.model.metadata_props.update(_metadata(task))
        data = converted.model_proto.SerializeToString()
        session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = dict(zip(names, map(Tensor.numpy, inputs), strict=True))
        return list(map(torch.from_numpy, session.run(None, feed)))

    return graph.write_if_equal(run, data, path)


def _metadata(task: Task) -> dict[str, str]:
    """Return the task's `info`, with its classes and preprocessing, as each format carries it."""
    return {"toolkit_info": json.dumps(_portable(task.info), default=str)}


def _portable(value: object, key: str = "") -> Any:
    """Return a value of `info` as plain data, with each path and URL cut down to its last part."""
    if isinstance(value, Mapping):
        return {name: _portable(inner, name) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item, key) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | Path) and key not in _LABELS and _LOCATION.fullmatch(str(value)):
        return Path(urlsplit(str(value)).path).name
    return value


class _Graph(nn.Module):
    """The module that is exported: `task.predict`, `task.inference` or the bare model.

    A `predict` turns the outputs of its own class's `inference` into probabilities or numbers. If a
    subclass has given `inference` other outputs, such as embeddings, it does not apply to them.
    """

    exports_inference = False

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task
        self.example = task.example_inputs()
        if not self.example or not all(map(torch.is_tensor, self.example)):
            raise UserError(
                f"The task {task.cfg.TASK.NAME} has no example_inputs() of tensors to trace its "
                "model with. Give it that method, or use --format safetensors."
            )
        self.eval()
        owner: Any = next((kind for kind in type(task).__mro__ if "predict" in vars(kind)), None)
        own_inference = getattr(owner, "inference", None)
        if owner and hasattr(task, "preprocess") and type(task).inference is not own_inference:
            batch = self.noise(_TRACED_BATCH)[0], None
            outputs = task.inference(batch)
            logits_shape = _TRACED_BATCH, task.info.get("num_classes")
            self.exports_inference = getattr(outputs, "shape", None) != logits_shape
            if not (self.exports_inference or outputs.allclose(owner.inference(task, batch))):
                raise UserError(
                    f"{type(task).__name__} changes the outputs of inference(), but inherits "
                    "predict(), which would take them for logits. Define predict(images) to return "
                    "what is exported."
                )

    def forward(self, *inputs: Tensor) -> object:
        if self.exports_inference:
            return self.task.inference((*inputs, None))
        return getattr(self.task, "predict", self.task.model)(*inputs)

    def noise(self, size: int) -> tuple[Tensor, ...]:
        """Return a batch like the task's example: noise for floats, and copies for other types."""
        generator = torch.Generator().manual_seed(size)
        return tuple(
            torch.randn(size, *part.shape[1:], dtype=part.dtype, generator=generator)
            if part.is_floating_point()
            else part[[0] * size]
            for part in self.example
        )

    def trace(self) -> torch.export.ExportedProgram:
        shapes = ({0: torch.export.Dim.DYNAMIC},) * len(self.example)
        with _exporting("torch.export"):
            program = torch.export.export(self, self.noise(_TRACED_BATCH), dynamic_shapes=(shapes,))
        # Each operation remembers the source files that called it, with their paths and lines.
        for module in program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.meta.pop("stack_trace", None)
        return program

    def write_if_equal(self, reloaded: Callable[..., object], data: bytes, path: Path) -> float:
        """Write `data` if what was reloaded from it agrees, and return the largest difference."""
        gap = 0.0
        for size in _CHECKED_BATCHES:
            inputs = self.noise(size)
            outputs = tensors_in(self(*inputs)), tensors_in(reloaded(*inputs))
            for live, found in zip(*outputs, strict=True):
                live = live.double()
                found = found.double()
                if live.shape != found.shape or not _agree(live, found):
                    raise RunError(
                        f"The exported model disagrees with the live one on a batch of {size}. "
                        "Does it draw random numbers or keep state in eval mode? Nothing was "
                        "written."
                    )
                gap = max(gap, float((live - found).abs().max()))
        file_io.write_bytes(path, data)
        return gap


def _agree(live: Tensor, found: Tensor) -> bool:
    if live.ndim > 1 and live.min() >= 0 and (live.sum(1) - 1).abs().max() < TOLERANCE:
        # Compare probabilities by their logs, since a saturated softmax hides errors in the logits.
        live = live.clamp_min(1e-30).log()
        found = found.clamp_min(1e-30).log()
    return bool((live - found).abs().max() <= TOLERANCE * live.abs().max().clamp_min(1))


@contextmanager
def _exporting(name: str) -> Iterator[None]:
    """Silence the exporters' messages about their own internals, and shorten their errors."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        reason = "\n".join(str(error.__cause__ or error).strip().splitlines()[:6])
        raise RunError(
            f"{name} cannot express this model; --format safetensors still works.\n{reason}"
        ) from error
    finally:
        logging.disable(before)
