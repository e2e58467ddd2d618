"""Running any of torch's operators for the stand-in, with the CPU's kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import map_tensors, tensors_in, torch_compat

from .memory import as_device, as_host, is_on_device, point_at
from .rules import COMPOSITE_KEYS, DeviceRuleError, Rules, leaves_device, ledger

generator = torch.Generator()

# These operators only concern how memory is viewed, although their schemas do not mark them so.
_RESHAPING = {"set_", "is_set_to", "_unsafe_view"}
_ALREADY_GENERIC = {
    "t_",
    "transpose_",
    "as_strided_",
    "detach_",
    "resize_as_",
    "squeeze_",
    "unsqueeze_",
    "_unsafe_view",
    "_has_same_storage_numel",
}


def needs_kernel(full_name: str) -> bool:
    """Return False for an operator that torch composes from others on any device."""
    if torch_compat.has_kernel(full_name, "CompositeImplicitAutograd"):
        return False
    if torch_compat.has_kernel(full_name, "CPU"):
        return True
    if not torch_compat.has_kernel(full_name, *COMPOSITE_KEYS):
        return False
    schema = torch_compat.schema(full_name)
    name = schema.name.partition("::")[2]
    return not (
        any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        or name in _ALREADY_GENERIC
        or name.endswith("_overrideable")
        or name.startswith(("unsafe_", "is_", "_pin", "sym_"))
    )


def run(full_name: str, /, *args: object, **kwargs: object) -> Any:
    return _kernel(full_name)(*args, **kwargs)


@cache
def _kernel(full_name: str) -> Callable[..., Any]:
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    reshapes_in_place = torch.Tag.inplace_view in operator.tags and name != "resize_"
    if operator.is_view or reshapes_in_place or name in _RESHAPING:
        return partial(torch_compat.call_cpu_kernel, operator)
    return partial(_compute, operator, Rules(operator, full_name))


def _compute(operator: Any, rules: Rules, /, *args: object, **kwargs: object) -> Any:
    arguments = dict(zip(rules.parameters, args, strict=False)) | kwargs
    rules.enforce(arguments)
    on_device = filter(is_on_device, tensors_in(arguments))
    aliases = {id(tensor): as_host(tensor) for tensor in on_device}
    on_host = map_tensors(lambda tensor: aliases.get(id(tensor), tensor), arguments)
    on_host |= {name: False for name in ("non_blocking", "pin_memory") if name in kwargs}
    if "device" in arguments and not leaves_device(arguments):
        on_host["device"] = "cpu"
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with _own_generator() if draws else nullcontext(), torch_compat.below_autograd():
        if rules.name == "copy_" and not isinstance(on_host["src"], Tensor):
            result = on_host["self"].fill_(on_host["src"])
        else:
            result = operator(**on_host)
    if leaves_device(arguments):
        return result

    # An operator returns the arguments that it has written to, and may have resized them.
    written = {}
    for tensor in tensors_in([arguments.get(name) for name in rules.written]):
        alias = aliases.get(id(tensor), tensor)
        written[id(alias)] = tensor
        if (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
            point_at(tensor, alias)

    def lift(tensor: Tensor) -> Tensor:
        if id(tensor) in written:
            return written[id(tensor)]
        if ledger.like_mps and tensor.dtype == torch.float64:
            raise DeviceRuleError(f"{rules.name} makes a float64 tensor, which MPS lacks")
        return as_device(tensor)

    return map_tensors(lift, result)


@contextmanager
def _own_generator() -> Iterator[None]:
    """Let the CPU's kernels draw from the stand-in's generator."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
