"""Building a task on the meta device, with the same weights as an ordinary build would have.

The model's own code runs unchanged. Its large tensors are "deferred": they are created on the meta
device, and every operator that fills them is recorded, with the state of its random generator. Any
single weight can then be computed later, bit for bit, however it was initialised. Small tensors are
ordinary tensors throughout.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.checkpoint.lazy import LazyTensor, function_name
from toolkit.tasks import Task
from toolkit.utils import (
    Settings,
    UserError,
    logger,
    map_tensors,
    seeding,
    tensors_in,
    torch_compat,
)
from toolkit.utils.device import CPU

from .placement import substitute
from .replay import Record, Step, View, computed, draw, record_of, records

SMALLEST_DEFERRED = 1 << 14  # elements
WORTH_A_WARNING = 64 << 20  # bytes
_META = torch.device("meta")
_OWN_META = "it makes tensors on the meta device itself"

_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_REALLOCATING = {"set_", "resize_", "resize_as_"}
_NEEDING_MEMORY = {
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "storage",
    "untyped_storage",
    "share_memory_",
}


def build_on_meta(build: Callable[[], Task]) -> Task:
    """Call `build`, deferring the task's large parameters. `Sharded` gives them values later.

    If the model's code does not allow this, the task is built again in the ordinary way, with a
    warning. Until the task is placed, its parameters must be read through `replay.computed`, and
    must not be written to.
    """
    random_state = seeding.get_rng_state()
    recorder = _Recorder()
    try:
        return _build_recorded(build, recorder)
    except Exception as error:
        if isinstance(error, UserError) and not (error.__cause__ or recorder.problem):
            raise
        reason = recorder.problem or f"{type(error).__name__}: {error}".partition("\n")[0]
    recorder.compute_in_place()  # A cache may hand the same tensors to the second build.
    seeding.set_rng_state(random_state)
    task = build()
    logger.warning(
        "The model cannot be built on the meta device, so each rank holds all of it until it is "
        "sharded (%s).",
        reason,
    )
    return task


def _build_recorded(build: Callable[[], Task], recorder: "_Recorder") -> Task:
    profiler = threading.getprofile()
    threading.setprofile(recorder.watch_thread)
    try:
        with _AsOnCpu(recorder), recorder:
            task = build()
    finally:
        threading.setprofile(profiler)
    if recorder.problem:  # The model's code may have caught the error.
        raise NotImplementedError
    parameters = list(task.parameters())
    if not recorder.compute_in_place(but=parameters):
        raise recorder.refuse("it keeps a large tensor that cannot be given values afterwards")
    if any(map(_is_own_meta, [*parameters, *task.buffers()])):
        raise recorder.refuse(_OWN_META)
    total = sum(parameter.nbytes for parameter in parameters)
    real = sum(parameter.nbytes for parameter in parameters if not record_of(parameter))
    held = min(real + recorder.held_bytes, total)
    if held > max(WORTH_A_WARNING, total // 4):
        logger.warning(
            "Each rank holds %d of the model's %d MiB until it is sharded, because those weights "
            "are loaded or made outside the meta device. To stream published weights in, build "
            "the model without them, and give their file as MODEL.WEIGHTS or to load_weights().",
            held >> 20,
            total >> 20,
        )
    elif real < total:
        logger.info("The model was built on the meta device.")
    return task


class _Call:
    """An operator with its arguments."""

    def __init__(self, operator: Any, args: Any, kwargs: Settings) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.name = operator.__name__.partition(".")[0]  # The overload's name follows the dot.
        self.tensors = tensors_in((args, kwargs))

    def kwargs_on(self, device: torch.device) -> Settings:
        return self.kwargs | {"device": device} if "device" in self.kwargs else self.kwargs

    def run_on_meta(self) -> object:
        args, kwargs = map_tensors(lambda t: t.to(_META), (self.args, self.kwargs_on(_META)))
        return self.operator(*args, **kwargs)

    def run_now(self) -> object:
        on_meta = self.kwargs.get("device") == _META
        args, kwargs = computed((self.args, self.kwargs_on(CPU) if on_meta else self.kwargs))
        return self.operator(*args, **kwargs)


class _Recorder(torch_compat.DispatchMode):
    """Runs the operators that create or use large tensors on the meta device, and records them.

    Attributes:
        problem: the reason why the record cannot be trusted, or an empty string.
        held_bytes: the size of the ordinary tensors that the record had to keep.
        follows_deferred: whether a function of a deferred tensor is running. If that function
            creates a tensor on its argument's device, as `new_tensor` does, the CPU is meant.
    """

    problem = ""
    held_bytes = 0
    follows_deferred = False

    def __init__(self) -> None:
        super().__init__()
        self.storages = weakref.WeakSet[Record]()
        self._beginnings: dict[object, list[float]] = {}

    def refuse(self, problem: str) -> NotImplementedError:
        self.problem = self.problem or problem
        return NotImplementedError(problem)

    def intercept(self, operator: Any, args: Any, kwargs: Any) -> object:
        with torch_compat.without_torch_functions():
            if self.follows_deferred and kwargs.get("device") == _META:
                kwargs = kwargs | {"device": CPU}
            call = _Call(operator, args, kwargs)
            if any(map(record_of, call.tensors)):
                return self._on_deferred(call)
            if not call.tensors and kwargs.get("device") == CPU and not kwargs.get("pin_memory"):
                return self._deferred_if_large(call)
            return operator(*args, **kwargs)

    def _on_deferred(self, call: _Call) -> object:
        operator = call.operator
        args = call.args
        kwargs = call.kwargs
        declared = torch_compat.operator_arguments(operator)
        given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
        writes = (each for each in declared if each.alias_info and each.alias_info.is_write)
        written = tensors_in([given.get(each.name) for each in writes])
        if any(map(_is_own_meta, call.tensors)):
            raise self.refuse(_OWN_META)
        if call.name in _REALLOCATING:
            raise self.refuse(f"it calls {call.name} on a large tensor")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if call.name == "equal" and self._beginning(args[0]) != self._beginning(args[1]):
            return False
        if any(map(record_of, written)):
            if not all(map(record_of, written)):
                raise self.refuse(f"{call.name} writes to large and small tensors at once")
            return self._record(call, written, call.run_on_meta())
        # BatchNorm's kernels update their statistics without declaring that.
        if written or "running_mean" in given or given.get("device") not in (None, CPU, _META):
            return call.run_now()
        return self._deferred_if_large(call)

    def _deferred_if_large(self, call: _Call) -> object:
        try:
            returned = call.run_on_meta()
        except Exception:  # The result's size depends on values, or there is no meta kernel.
            return call.run_now()
        results = tensors_in(returned)
        # The operator returned a view without declaring that.
        if results and all(map(record_of, results)):
            return returned
        is_large = any(each.numel() >= SMALLEST_DEFERRED for each in results)
        is_dense = all(each.layout == torch.strided for each in call.tensors + results)
        return self._record(call, [], returned) if is_large and is_dense else call.run_now()

    def _record(self, call: _Call, written: list[Tensor], returned: object) -> object:
        """Add a step for a call that has run on the meta device, and pass on what it returned."""
        name = call.name
        read = call.tensors
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        if takes_only_shape or (name in _OVERWRITING and View(read[0]).fills_storage()):
            read = read[1:]
        parents = [record.last for record in map(record_of, read) if record and record.last]
        args, kwargs = map_tensors(self._kept, (call.args, call.kwargs_on(CPU)))
        step = Step(call.operator, args, kwargs, parents)
        for tensor in tensors_in(returned):
            is_new = not record_of(tensor)
            if is_new:
                storage = tensor.untyped_storage()
                record = records[storage] = Record(storage.nbytes())
                self.storages.add(record)
                written.append(tensor)
            step.results.append(View(tensor) if is_new else None)
        for storage in map(Tensor.untyped_storage, written):
            if records[storage].nbytes != storage.nbytes():
                raise self.refuse(f"{name} resizes a large tensor")
            records[storage].last = None if "empty" in name else step
        if torch.Tag.nondeterministic_seeded in call.operator.tags:
            own = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
            step.generator = next(own, torch.default_generator)
            step.random_state = step.generator.get_state()
            draw(step)
        return returned

    def _kept(self, tensor: Tensor) -> View | Tensor:
        if record_of(tensor):
            return View(tensor)
        self.held_bytes += tensor.nbytes
        return tensor.clone()

    def _beginning(self, tensor: Tensor) -> list[float]:
        """Return a tensor's first values, which are cached.

        Without this shortcut, a search for equal weights would compute each weight again for every
        pair.
        """
        record = record_of(tensor)
        key = record and (record.last, View(tensor).layout)
        if not key or key not in self._beginnings:
            self._beginnings[key] = computed(tensor).flatten()[:8].tolist()
        return self._beginnings[key]

    def watch_thread(self, frame: FrameType, event: str, argument: object) -> None:
        """As a new thread's profiler, refuse its use of deferred tensors, which is not recorded."""
        in_init = event == "call" and frame.f_globals.get("__name__") == nn.init.__name__
        used = frame.f_locals.values() if in_init else [getattr(argument, "__self__", None)]
        if any(map(record_of, used)):
            self.refuse("it uses a large tensor in another thread")

    def compute_in_place(self, but: Iterable[Tensor] = ()) -> bool:
        """Give values to deferred tensors, whether in buffers, attributes or closures.

        Returns:
            Whether that succeeded for all of them, except those in `but`.
        """
        gc.collect()
        spared = set(but)
        found = [t for t in gc.get_objects() if record_of(t) in self.storages and t not in spared]
        waiting = list(zip(found, computed(found), strict=True))
        for _ in range(2):  # A tensor cannot be swapped before its views are.
            waiting = [pair for pair in waiting if not _swap(*pair)]
        return not waiting


def _is_own_meta(tensor: Tensor) -> bool:
    return tensor.is_meta and not record_of(tensor)


class _AsOnCpu(TorchFunctionMode):
    """Makes deferred tensors look like CPU tensors, because `torch.nn.init` skips meta tensors."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(func)
        first: Any = args[0] if args else None
        if record := record_of(first):
            if name in ("device", "is_meta", "is_cpu"):
                return func(torch.empty(0, device=CPU))
            if name in ("new_tensor", "new") and not isinstance(args[-1], Tensor):
                return func(torch.empty(0, dtype=first.dtype), *args[1:], **kwargs)
            if name == "tolist":
                return computed(first).tolist()
            if name in _NEEDING_MEMORY:
                raise self.recorder.refuse(f"it calls {name}() on a large tensor")
            if name == "copy_" and len(args) == 2 and isinstance(args[1], LazyTensor):
                target = View(first)
                if target.fills_storage() and first.shape == args[1].shape:
                    record.last = Step(torch.ops.aten.copy_.default, (target, args[1]), {}, [])
                    return first
        if not any(map(record_of, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        self.recorder.follows_deferred = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.recorder.follows_deferred = False
        may_move = name in ("to", "cpu", "as_tensor") and not kwargs.get("copy")
        if may_move and record and record_of(result):
            # Moving a CPU tensor to the CPU returns the same tensor, so writes to the result must
            # reach the original.
            is_same = (result.dtype, result.stride()) == (first.dtype, first.stride())
            return first if is_same else result
        return result


def _swap(deferred: Tensor, values: Tensor) -> bool:
    real = nn.Parameter(values, False) if isinstance(deferred, nn.Parameter) else values.detach()
    vars(real).update(vars(deferred))
    try:
        torch.utils.swap_tensors(deferred, real.requires_grad_(deferred.requires_grad))
    except RuntimeError:
        return False
    return True


def shapes_only(module: nn.Module) -> ExitStack:
    """If any parameter is deferred, put all of the module's tensors on meta, so that it can run."""
    empty = {}
    if any(map(record_of, module.parameters())):
        empty = {buffer: buffer.to(_META) for buffer in module.buffers()}
        for weight in module.parameters():
            empty[weight] = nn.Parameter(weight.detach().to(_META), weight.requires_grad)
    return substitute(module, empty)
