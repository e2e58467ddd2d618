"""Building a task on the meta device, with the same weights as an ordinary build would have.

The model's own code runs unchanged. Its large tensors are "deferred": they are created on the meta
device, and every operator that fills them is recorded, with the state of its random generator. Any
single weight can then be computed later, bit for bit, however it was initialised. Small tensors are
ordinary tensors throughout.
"""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from toolkit.checkpoint.lazy import LazyTensor, function_name
from toolkit.tasks import Task
from toolkit.utils import UserError, seeding, torch_compat
from toolkit.utils.device import CPU
from toolkit.utils.tree import map_tensors, tensors_in

from .placement import substitute
from .replay import Record, Step, View, computed, draw, record_of, records

logger = logging.getLogger(__name__)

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
    random_state, recorder = seeding.get_rng_state(), _Recorder()
    try:
        return _build_recorded(build, recorder)
    except Exception as error:
        if isinstance(error, UserError) and error.__cause__ is None and not recorder.problem:
            raise
        reason = recorder.problem or f"{type(error).__name__}: {error}".partition("\n")[0]
    _compute_in_place(recorder, but=[])  # A cache may hand the same tensors to the second build.
    seeding.set_rng_state(random_state)
    task = build()
    logger.warning(
        "The model cannot be built on the meta device, so each rank holds all of it until it is "
        "sharded (%s).",
        reason,
    )
    return task


def _build_recorded(build: Callable[[], Task], recorder: "_Recorder") -> Task:
    with _AsOnCpu(recorder), recorder, _watching_threads(recorder):
        task = build()
    if recorder.problem:  # The model's code may have caught the error.
        raise NotImplementedError(recorder.problem)
    if not _compute_in_place(recorder, but=list(task.parameters())):
        raise recorder.refuse("it keeps a large tensor that cannot be given values afterwards")
    if any(t.is_meta and not record_of(t) for t in (*task.parameters(), *task.buffers())):
        raise recorder.refuse(_OWN_META)
    total = sum(parameter.nbytes for parameter in task.parameters())
    real = sum(parameter.nbytes for parameter in task.parameters() if not record_of(parameter))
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


class _Recorder(torch_compat.DispatchMode):
    """Runs the operators that create or use large tensors on the meta device, and records them.

    Attributes:
        problem: the reason why the record cannot be trusted, or an empty string.
        held_bytes: the size of the ordinary tensors that the record had to keep.
        follows_deferred: whether a function of a deferred tensor is running. If that function
            creates a tensor on its argument's device, as `new_tensor` does, the CPU is meant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.problem = ""
        self.held_bytes = 0
        self.follows_deferred = False
        self.storages: set[int] = set()
        self._beginnings: dict[Any, list[Any]] = {}

    def refuse(self, problem: str) -> NotImplementedError:
        self.problem = self.problem or problem
        return NotImplementedError(problem)

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch_compat.without_torch_functions():
            if self.follows_deferred and kwargs.get("device") == _META:
                kwargs = kwargs | {"device": CPU}
            tensors = tensors_in((args, kwargs))
            if any(map(record_of, tensors)):
                return self._on_deferred(operator, args, kwargs)
            if not tensors and kwargs.get("device") == CPU and not kwargs.get("pin_memory"):
                return self._deferred_if_large(operator, args, kwargs)
            return operator(*args, **kwargs)

    def _on_deferred(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, declared = operator.overloadpacket.__name__, torch_compat.operator_arguments(operator)
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        writes = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
        written = tensors_in([given.get(each) for each in writes])
        if any(each.is_meta and not record_of(each) for each in tensors_in(given)):
            raise self.refuse(_OWN_META)
        if name in _REALLOCATING:
            raise self.refuse(f"it calls {name} on a large tensor")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if name == "equal" and self._begin_differently(*args):
            return False
        if any(map(record_of, written)):
            if not all(map(record_of, written)):
                raise self.refuse(f"{name} writes to large and small tensors at once")
            returned = _run_on_meta(operator, args, kwargs)
            self._record(operator, args, kwargs, written, returned)
            return returned
        # BatchNorm's kernels update their statistics without declaring that.
        if written or "running_mean" in given or given.get("device") not in (None, CPU, _META):
            return _run_now(operator, args, kwargs)
        return self._deferred_if_large(operator, args, kwargs)

    def _deferred_if_large(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            returned = _run_on_meta(operator, args, kwargs)
        except Exception:  # The result's size depends on values, or there is no meta kernel.
            return _run_now(operator, args, kwargs)
        results = tensors_in(returned)
        # The operator returned a view without declaring that.
        if results and all(map(record_of, results)):
            return returned
        is_large = any(each.numel() >= SMALLEST_DEFERRED for each in results)
        is_dense = all(each.layout == torch.strided for each in tensors_in((args, kwargs, results)))
        if not (is_large and is_dense):
            return _run_now(operator, args, kwargs)
        self._record(operator, args, kwargs, [], returned)
        return returned

    def _record(
        self,
        operator: Any,
        args: Any,
        kwargs: dict[str, Any],
        written: list[torch.Tensor],
        returned: Any,
    ) -> None:
        name, read = operator.overloadpacket.__name__, tensors_in((args, kwargs))
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        if takes_only_shape or (name in _OVERWRITING and View(args[0]).fills_storage()):
            read = read[1:]
        parents = [record.last for record in map(record_of, read) if record and record.last]
        kept_args, kept_kwargs = map_tensors(self._kept, (args, _placed(kwargs, CPU)))
        step = Step(operator, kept_args, kept_kwargs, parents)
        made = []
        for tensor in tensors_in(returned):
            is_new = not record_of(tensor)
            if is_new:
                storage = tensor.untyped_storage()
                records[storage] = Record(storage.nbytes())
                self.storages.add(records[storage].number)
                made.append(tensor)
            step.results.append(View(tensor) if is_new else None)
        for tensor in written + made:
            record = records[tensor.untyped_storage()]
            if record.nbytes != tensor.untyped_storage().nbytes():
                raise self.refuse(f"{name} resizes a large tensor")
            record.last = None if "empty" in name else step
        if torch.Tag.nondeterministic_seeded in operator.tags:
            own = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
            step.generator = next(own, torch.default_generator)
            step.random_state = step.generator.get_state()
            draw(step)

    def _kept(self, tensor: torch.Tensor) -> Any:
        if record_of(tensor):
            return View(tensor)
        self.held_bytes += tensor.nbytes
        return tensor.clone()

    def _begin_differently(self, *tensors: torch.Tensor) -> bool:
        """Return whether the first values of two tensors differ. Those values are cached.

        Without this shortcut, a search for equal weights would compute each weight again for every
        pair.
        """

        def beginning(tensor: torch.Tensor) -> list[Any]:
            record = record_of(tensor)
            key = (record.last, View(tensor).layout) if record else None
            if key is None or key not in self._beginnings:
                self._beginnings[key] = computed(tensor).flatten()[:8].tolist()
            return self._beginnings[key]

        return beginning(tensors[0]) != beginning(tensors[1])


def _placed(kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return kwargs | {"device": device} if "device" in kwargs else kwargs


def _run_on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(lambda tensor: tensor.to(_META), (args, kwargs))
    return operator(*args, **_placed(kwargs, _META))


def _run_now(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = computed((args, kwargs))
    return operator(*args, **kwargs | ({"device": CPU} if kwargs.get("device") == _META else {}))


class _AsOnCpu(TorchFunctionMode):
    """Makes deferred tensors look like CPU tensors, because `torch.nn.init` skips meta tensors."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and (record := record_of(args[0])):
            name = function_name(func)
            if name in ("device", "is_meta", "is_cpu"):
                return func(torch.empty(0, device=CPU))
            if name in ("new_tensor", "new") and not isinstance(args[-1], torch.Tensor):
                return func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs or {})
            if name == "tolist":
                return computed(args[0]).tolist()
            if name in _NEEDING_MEMORY:
                raise self.recorder.refuse(f"it calls {name}() on a large tensor")
            if name == "copy_" and len(args) == 2 and isinstance(args[1], LazyTensor):
                target = View(args[0])
                if target.fills_storage() and args[0].shape == args[1].shape:
                    record.last = Step(torch.ops.aten.copy_.default, (target, args[1]), {}, [])
                    return args[0]
        kwargs = kwargs or {}
        if not any(map(record_of, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        self.recorder.follows_deferred = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.recorder.follows_deferred = False
        may_move = function_name(func) in ("to", "cpu", "as_tensor") and not kwargs.get("copy")
        if may_move and args and record_of(args[0]) and record_of(result):
            # Moving a CPU tensor to the CPU returns the same tensor, so writes to the result must
            # reach the original.
            is_same = (result.dtype, result.stride()) == (args[0].dtype, args[0].stride())
            return args[0] if is_same else result
        return result


@contextlib.contextmanager
def _watching_threads(recorder: _Recorder) -> Iterator[None]:
    """Refuse the build if a new thread uses a deferred tensor: only this thread is recorded."""

    def watch(frame: Any, event: str, argument: Any) -> None:
        in_init = event == "call" and frame.f_globals.get("__name__") == nn.init.__name__
        used = frame.f_locals.values() if in_init else [getattr(argument, "__self__", None)]
        if any(map(record_of, used)):
            recorder.refuse("it uses a large tensor in another thread")

    earlier = threading.getprofile()
    threading.setprofile(watch)
    try:
        yield
    finally:
        threading.setprofile(earlier)


def _compute_in_place(recorder: _Recorder, but: list[nn.Parameter]) -> bool:
    """Give values to all deferred tensors except `but`, whether in buffers, attributes or closures.

    Returns:
        Whether that succeeded for all of them.
    """
    gc.collect()
    spared = set(map(id, but))
    found = [
        each
        for each in gc.get_objects()
        if (record := record_of(each))
        if record.number in recorder.storages and id(each) not in spared
    ]
    waiting = list(zip(found, computed(found), strict=True))
    for _ in range(2):  # A tensor cannot be swapped before its views are.
        waiting = [pair for pair in waiting if not _swap(*pair)]
    return not waiting


def _swap(deferred: torch.Tensor, values: torch.Tensor) -> bool:
    real = nn.Parameter(values, False) if isinstance(deferred, nn.Parameter) else values.detach()
    vars(real).update(vars(deferred))
    try:
        torch.utils.swap_tensors(deferred, real.requires_grad_(deferred.requires_grad))
    except RuntimeError:
        return False
    return True


def shapes_only(module: nn.Module) -> contextlib.ExitStack:
    """If any parameter is deferred, put all of the module's tensors on meta, so that it can run."""
    empty: dict[torch.Tensor, torch.Tensor] = {}
    if any(map(record_of, module.parameters())):
        empty |= {buffer: buffer.to(_META) for buffer in module.buffers()}
        for weight in module.parameters():
            empty[weight] = nn.Parameter(weight.detach().to(_META), weight.requires_grad)
    return substitute(module, empty)
