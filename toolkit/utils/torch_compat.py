"""Every use of torch's private names, so that only this file needs checking against a new torch.

Everything here is tested on the oldest and the newest torch that the toolkit supports.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.library import Library, fallthrough_kernel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, backend_registration
from torch.utils.data._utils import collate, worker

from .aliases import Settings
from .attributes import temporarily

# Kernels that work on a whole list of tensors at once.

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_lerp_ = torch._foreach_lerp_
foreach_maximum_ = torch._foreach_maximum_
foreach_mul_ = torch._foreach_mul_
foreach_reciprocal_ = torch._foreach_reciprocal_
foreach_sqrt = torch._foreach_sqrt
foreach_sub_ = torch._foreach_sub_


def foreach_norm(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return each tensor's norm. Sparse tensors work too, although torch 2.11 refuses them."""
    return torch._foreach_norm([t.coalesce().values() if t.is_sparse else t for t in tensors])


# Shorter ways through torch's Python

_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def step_on_cpu(optimizer: torch.optim.Optimizer) -> None:
    """Call `optimizer.step()`, or for torch's fused Adam only its kernel, if nothing watches it.

    The Python around that kernel takes as long as a small model's forward pass.
    """
    is_plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )
    if not (is_plain and all(group["fused"] for group in optimizer.param_groups)):
        optimizer.step()
        return
    for group in optimizer.param_groups:
        # These are the weights, the gradients, three kinds of moments, and the counts of steps.
        lists: list[list[Tensor]] = [[] for _ in range(6)]
        optimizer._init_group(group, *lists)  # type: ignore[attr-defined]
        names = "lr", "weight_decay", "eps", "amsgrad", "maximize"
        options = {name: group[name] for name in names}
        beta1, beta2 = map(float, group["betas"])
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        if lists[0]:
            with torch.no_grad():
                foreach_add_(lists[-1], [_ONE] * len(lists[-1]))
                kernel(*lists, beta1=beta1, beta2=beta2, **options)


def collating(kinds: Sequence[type], function: Callable[..., object]) -> Callable[[Any], Any]:
    """Return `default_collate`, with `function` for the values of these types."""
    functions = collate.default_collate_fn_map | dict.fromkeys(kinds, function)
    return partial(collate.collate, collate_fn_map=functions)


# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
BatchOrInstanceNorm = nn.modules.batchnorm._NormBase

MODULE_TABLES = ("_modules", "_parameters")
"""The attributes in which a module keeps its children and its parameters."""


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict, not a copy, that holds a module's own buffers. An entry may be None."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict, not a copy, that holds a module's own parameters. An entry may be None."""
    return module._parameters


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """Return those of the module's own buffers that are part of its state dict."""
    unsaved = module._non_persistent_buffers_set
    return [b for name, b in module._buffers.items() if b is not None and name not in unsaved]


def without_forward_hooks(
    module: nn.Module, unwanted: Callable[[Any], bool]
) -> AbstractContextManager[None]:
    """Inside the block, remove the forward hooks and pre-hooks for which `unwanted` is true."""
    before, after = (
        OrderedDict((key, hook) for key, hook in table.items() if not unwanted(hook))
        for table in (module._forward_pre_hooks, module._forward_hooks)
    )
    return temporarily(module, _forward_pre_hooks=before, _forward_hooks=after)


def wrap_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make `module(...)` call `wrap(the module's ordinary call)` instead.

    The wrapper is stored in the attribute that `Module.compile` uses. A copy of the module
    therefore does not inherit the wrapper, and torch.compile ignores the wrapper when it traces.
    """
    module._compiled_call_impl = wrap(module._call_impl)


def keeping_call(module: nn.Module) -> AbstractContextManager[None]:
    """On leaving the block, undo any `wrap_call` that was applied to the module inside it."""
    return temporarily(module, _compiled_call_impl=module._compiled_call_impl)


def unsaved_buffer_names(model: nn.Module) -> set[str]:
    """Return the dotted names of the buffers that are not part of the state dict."""
    named = model.named_modules()
    return {f"{p}.{n}".lstrip(".") for p, m in named for n in m._non_persistent_buffers_set}


# Loaders and ranks


def stop_loader_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def worker_info_as(info: object) -> AbstractContextManager[None]:
    """Make `get_worker_info()` return `info`, which may be None, within the block."""
    return temporarily(worker, _worker_info=info)


def pose_as_rank(rank: int, world_size: int) -> None:
    """Make torch.distributed report this rank and world size in a process that has no peers."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())


def collectives_so_far() -> int:
    """Return how many collective operations this rank has begun in torch's default group."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() if dist.is_initialized() else 0


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int) -> None:
    """Overwrite `tensors` with those of rank 0, packed into messages of about `bucket_bytes`."""
    world: Any = dist.group.WORLD
    dist._broadcast_coalesced(world, tensors, bucket_bytes, 0)


# Intercepting operators, and inspecting tensors without reading their values


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A context in which `intercept` is called in place of each of this thread's operators."""

    supports_higher_order_operators = True

    def intercept(self, operator: object, args: tuple[object, ...], kwargs: Settings) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})


# torch leaves this dispatch key to other libraries. It comes before autocast and autograd.
_INTERCEPTION = "DeferredInit"
_INTERCEPTION_KEY = torch._C._dispatch_key_parse(_INTERCEPTION)

Handlers = Mapping[str, Callable[..., Any]]

_active_handlers: list[Handlers] = []
_registered: dict[str, Library] = {}


@contextmanager
def intercepting(handlers: Handlers, often: bool = False) -> Iterator[None]:
    """Offer this thread's calls of some operators to `handlers`, before autocast and autograd.

    Unlike a `TorchFunctionMode`, this changes nothing for other operators, which do not even pass
    through Python.

    Args:
        handlers: functions by the name of an `aten` operator, such as `conv2d.padding`. Each gets
            the operator's arguments, and returns its result, or None to leave the call to torch.
        often: keep the operators registered after the block, which makes the next one cheap.
    """
    _pass_over_other_operators()
    new = handlers.keys() - _registered.keys()
    for name in new:
        _registered[name] = _register(name)
    _active_handlers.append(handlers)
    try:
        with torch._C._IncludeDispatchKeyGuard(_INTERCEPTION_KEY):
            yield
    finally:
        _active_handlers.pop()
        if not often:
            for name in new:
                _registered.pop(name)._destroy()


@cache
def _pass_over_other_operators() -> Library:
    library = Library("_", "IMPL", _INTERCEPTION)
    library.fallback(fallthrough_kernel)
    return library


def _register(name: str) -> Library:
    function, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, function), overload or "default")
    own_key = torch._C.DispatchKeySet(_INTERCEPTION_KEY)
    later_keys = torch._C._dispatch_keyset_full_after(_INTERCEPTION_KEY)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for handlers in _active_handlers:
            if name in handlers:
                with torch._C._ExcludeDispatchKeyGuard(own_key):
                    result = handlers[name](*args, **kwargs)
                if result is not None:
                    return result
        return operator.redispatch(keys & later_keys, *args, **kwargs)

    library = Library("aten", "IMPL", _INTERCEPTION)
    library.impl(name, kernel, with_keyset=True)
    return library


def run_inside(
    operators: Sequence[str], context: Callable[[], AbstractContextManager[None]]
) -> Library:
    """Run these aten operators within `context()`, in any thread, while the result is kept."""
    key = torch._C.DispatchKey.BackendSelect  # Every call passes this key just before its kernel.

    def call(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return operator.redispatch(keys.remove(key), *args, **kwargs)

    library = Library("aten", "IMPL")
    for name in operators:
        kernel = partial(call, getattr(torch.ops.aten, name).default)
        library.impl(name, kernel, key.name, with_keyset=True)
    return library


def deterministic_compiler() -> Any:
    """Return a context in which torch.compile never lets timing choose between ways to round."""
    from torch._inductor import config

    return config.patch(deterministic=True)


without_dispatch_modes = _python_dispatch._disable_current_modes

without_torch_functions = torch._C.DisableTorchFunction
"""A context in which the `__torch_function__` of modes and tensors is not called."""


def runs_eagerly() -> bool:
    """Whether no `torch.func` transform, forward-mode gradient, dispatch mode or tracer is on."""
    return (
        not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not _python_dispatch.is_in_torch_dispatch_mode()
        and not torch.jit.is_tracing()
    )


def records_plain_autograd() -> bool:
    """Whether operators run eagerly and are recorded, outside any activation checkpointing."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return torch.is_grad_enabled() and not has_hooks and runs_eagerly()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with oneDNN, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def enable_amx() -> bool:
    """Ask the operating system for the use of the CPU's AMX registers, and return its answer."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def operator_arguments(operator: Any) -> list[Any]:
    """Return the declared arguments of an operator.

    Each has a `name`, and an `alias_info` that tells whether the operator writes to the argument.
    """
    return operator._schema.arguments


def times_written(tensor: Tensor) -> int:
    """Return the tensor's version counter, which every in-place operation increases."""
    return tensor._version


class WatchedTensor(Tensor):
    """A class to assign to a tensor's `__class__`, to learn if code goes behind autograd's back.

    The tensor's `on_access()` is called before a hook is put on it, and before `data` or `grad_fn`
    is used. Operators treat it as a plain tensor, and return plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    on_access: Callable[[], None]

    def __getattribute__(self, name: str) -> Any:
        if name in ("data", "grad_fn", "register_hook", "retain_grad"):
            self.on_access()
        elif name == "_is_param" and _python_dispatch.is_in_torch_dispatch_mode():
            # A compiled graph's first run asks this of each tensor, and then refuses any subclass.
            self.on_access()
            if torch._guards.TracingContext.try_get() is None:
                self.__class__ = Tensor  # type: ignore[assignment]
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            self.on_access()
        super().__setattr__(name, value)


def offset_in_file(tensor: Tensor) -> int:
    """Return the byte offset in its file of a tensor that `torch.load` put on the meta device."""
    storage: Any = tensor.untyped_storage()
    return storage._checkpoint_offset


# The dispatcher, for the stand-in device


BackendModule = backend_registration._DummyBackendModule
"""The base class of the object that is installed as `torch.<device type>`."""


register_backend = backend_registration._setup_privateuseone_for_python_backend
"""Register the one device type that torch reserves for extensions. This cannot be undone."""

operator_names = torch._C._dispatch_get_all_op_names
"""Return the names of all operators, such as `aten::add.Tensor`."""

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def has_kernel(operator_name: str, *dispatch_keys: str) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has(operator_name, key) for key in dispatch_keys)


def schema(operator_name: str) -> Any:
    name, _, overload = operator_name.partition(".")
    return torch._C._get_schema(name, overload)


def call_cpu_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel, whichever device the tensors claim to be on."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def below_backend_autocast() -> AbstractContextManager[object]:
    key = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def empty_backend_tensor(dtype: torch.dtype) -> Tensor:
    return torch._C._acc.create_empty_tensor((0,), dtype)


def alias_storage(storage: torch.UntypedStorage, device: torch.device) -> Any:
    """Return a storage that reports `device`, but borrows the memory of `storage`."""
    alias = torch._C._construct_storage_from_data_pointer
    return alias(storage.data_ptr(), device, storage.nbytes())
