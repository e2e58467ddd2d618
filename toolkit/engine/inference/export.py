"""Writing a task's model in a portable format, checked against the live model."""

import contextlib
import functools
import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor, nn

from toolkit.config.components import look_up
from toolkit.tasks import Task
from toolkit.utils import Registry, UserError, require
from toolkit.utils.errors import RunError
from toolkit.utils.file_io import atomic_write
from toolkit.utils.tree import tensors_in

EXPORT_REGISTRY = Registry("export format")
"""Functions `(task, path, /)` that write a file or a folder for `toolkit export --format NAME`.

The task is on the CPU and in eval mode, and gradients are off. A function that reloads its output
to check it returns the largest absolute difference from the live model. Any other returns None.
"""

# The name under which each format carries the task's `info` (classes, preprocessing) as JSON.
INFO_KEY = "toolkit_info"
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
        gap: float | None = write(task, path)
    return gap


@EXPORT_REGISTRY.register(name="safetensors")
def write_safetensors(task: Task, path: Path, /) -> float:
    """Writes the weights of `task.model`, without its code.

    The task's `info` is stored as JSON in the file's metadata, under `toolkit_info`.

    Raises:
        UserError: if safetensors is not installed, or the state dict holds anything but tensors.
    """
    library = require("safetensors.torch", extra="export")
    state = task.model.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UserError(
            f"safetensors holds only tensors, and {others[0]} is not. Use --format pt2."
        )
    # safetensors accepts neither channels-last tensors nor tensors that share memory.
    copies = {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()}
    data: bytes = library.save(copies, {"format": "pt", INFO_KEY: _info_json(task)})
    loaded = library.load(data)
    for name, tensor in state.items():
        if name not in loaded or not torch.equal(loaded[name], tensor):
            raise RunError(f"The exported {name} differs from the model's. Nothing was written.")
    with atomic_write(path) as file:
        file.write(data)
    return 0.0


@EXPORT_REGISTRY.register(name="pt2")
def write_pt2(task: Task, path: Path, /) -> float:
    """Writes a `torch.export` program that takes any batch size.

    The program computes `task.predict` if the task has that method, and otherwise `task.model`. Its
    inputs are shaped like `task.example_inputs()`. The task's `info` is stored as JSON in the extra
    file `toolkit_info`.

    Raises:
        UserError: if the task has no example inputs.
        RunError: if the model cannot be traced, or the reloaded program disagrees with it.
    """
    return _write_graph(task, path, _pt2)


@EXPORT_REGISTRY.register(name="onnx")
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
    return _write_graph(task, path, _onnx)


def _write_graph(task: Task, path: Path, convert: Callable[..., Any]) -> float:
    """Convert the task, reload the result, and write it only if its outputs match the task's."""
    graph = _Graph(task)
    data, reloaded = convert(graph, _info_json(task))
    gap = max(_compare(graph, reloaded, size) for size in _CHECKED_BATCHES)
    with atomic_write(path) as file:
        file.write(data)
    return gap


def _info_json(task: Task) -> str:
    return json.dumps(_portable(task.info), default=str)


def _portable(value: Any, key: str = "") -> Any:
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


def _predictor(task: Any) -> Callable[..., Any]:
    """Return the function to export: `task.predict`, `task.inference` or the bare model.

    A `predict` turns the outputs of its own class's `inference` into probabilities or numbers. If a
    subclass has given `inference` other outputs, such as embeddings, it does not apply to them.
    """
    owner: Any = next((kind for kind in type(task).__mro__ if "predict" in vars(kind)), None)
    if owner is None:
        return task.model
    if not hasattr(task, "preprocess") or type(task).inference is getattr(owner, "inference", None):
        return task.predict
    batch = _noise_like(task.example_inputs(), _TRACED_BATCH)[0], None
    outputs = task.inference(batch)
    if getattr(outputs, "shape", None) != (_TRACED_BATCH, task.info.get("num_classes")):
        return lambda images: task.inference((images, None))
    if not torch.allclose(outputs, owner.inference(task, batch)):
        raise UserError(
            f"{type(task).__name__} changes the outputs of inference(), but inherits predict(), "
            "which would take them for logits. Define predict(images) to return what is exported."
        )
    return task.predict


def _noise_like(example: Sequence[Tensor], size: int) -> tuple[Tensor, ...]:
    """Return a batch like a task's example: noise for floats, and copies for other types."""
    generator = torch.Generator().manual_seed(size)
    return tuple(
        torch.randn(size, *part.shape[1:], dtype=part.dtype, generator=generator)
        if part.is_floating_point()
        else part[:1].repeat_interleave(size, dim=0)
        for part in example
    )


class _Graph(nn.Module):
    """The module that is exported, together with inputs to trace and check it with."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task, self.example = task, task.example_inputs()
        if not self.example or not all(isinstance(part, Tensor) for part in self.example):
            raise UserError(
                f"The task {task.cfg.TASK.NAME} has no example_inputs() of tensors to trace its "
                "model with. Give it that method, or use --format safetensors."
            )
        self.eval()
        self.predict = functools.partial(_predictor(task))  # The model must not be a child twice.

    def forward(self, *inputs: Tensor) -> Any:
        return self.predict(*inputs)

    def trace(self) -> torch.export.ExportedProgram:
        inputs = _noise_like(self.example, _TRACED_BATCH)
        shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
        with _exporting("torch.export"):
            program = torch.export.export(self, inputs, dynamic_shapes=(shapes,))
        # Each operation remembers the source files that called it, with their paths and lines.
        for module in program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.meta.pop("stack_trace", None)
        return program


def _pt2(graph: _Graph, info: str) -> tuple[bytes, Callable[..., Any]]:
    # Like safetensors, a saved program needs its weights in the contiguous layout.
    program, file = graph.to(memory_format=torch.contiguous_format).trace(), io.BytesIO()
    with _exporting("torch.export"):
        torch.export.save(program, file, extra_files={INFO_KEY: info})
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(graph: _Graph, info: str) -> tuple[bytes, Callable[..., Any]]:
    require("onnxscript", extra="export")
    runtime = require("onnxruntime", extra="export")
    if sum(tensor.nbytes for tensor in graph.task.model.parameters()) >= 2**31:
        raise UserError("One ONNX file holds at most 2 GiB of weights. Use --format pt2.")
    count = len(graph.example)
    names = ["input"] if count == 1 else [f"input_{index}" for index in range(count)]
    program = graph.trace()
    with _exporting("ONNX"):
        converted: Any = torch.onnx.export(
            program,
            input_names=names,
            output_names=["output"],
            dynamic_shapes=(tuple({0: "batch"} for _ in names),),
            verbose=False,
        )
        converted.model.metadata_props[INFO_KEY] = info
        data = converted.model_proto.SerializeToString()
        session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return data, run


def _compare(graph: _Graph, reloaded: Callable[..., Any], size: int) -> float:
    """Return the largest difference on a batch of `size`. Raise RunError if it exceeds rounding."""
    inputs, gap = _noise_like(graph.example, size), 0.0
    for live, found in zip(tensors_in(graph(*inputs)), tensors_in(reloaded(*inputs)), strict=True):
        live, found = live.double(), found.double()
        if live.shape != found.shape or not _agree(live, found):
            raise RunError(
                f"The exported model disagrees with the live one on a batch of {size}. Does it "
                "draw random numbers or keep state in eval mode? Nothing was written."
            )
        gap = max(gap, float((live - found).abs().max()))
    return gap


def _agree(live: Tensor, found: Tensor) -> bool:
    if live.ndim > 1 and live.min() >= 0 and (live.sum(1) - 1).abs().max() < TOLERANCE:
        # Compare probabilities by their logs, since a saturated softmax hides errors in the logits.
        live, found = live.clamp_min(1e-30).log(), found.clamp_min(1e-30).log()
    return bool((live - found).abs().max() <= TOLERANCE * live.abs().max().clamp_min(1))


@contextlib.contextmanager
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
