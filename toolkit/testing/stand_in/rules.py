"""What a GPU refuses, and what makes the host wait for one."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import Settings, tensors_in, torch_compat

from ..source_line import current_line
from .memory import DEVICE_TYPE, is_on_device

COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

_INDEXING = {
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
    "_unsafe_index",
    "_unsafe_index_put",
}
# These return a Python value, or a tensor whose shape depends on values.
_WAITING = {
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "repeat_interleave",
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_svd",
}
_ARGUMENTS_ON_THE_HOST = {
    "lengths",
    "batch_sizes",
    "input_lengths",
    "target_lengths",
    "scalars",
    "lr",
    "tensor_indices_or_sections",
}
# Like pointwise operators, these take a CPU tensor without dimensions as a plain number.
_TAKING_HOST_SCALARS = {
    "fill",
    "masked_fill",
    "index_fill",
    "index_put",
    "_index_put_impl",
    "where",
    "normal",
    "_foreach_mul",
    "_foreach_div",
    "_foreach_add",
    "floor_divide",
    "searchsorted",
    "linspace",
}


class DeviceRuleError(RuntimeError):
    """An operation that a real GPU would refuse."""


class Ledger:
    """The stand-in's count of waits, and its one setting.

    Attributes:
        waits: How often the host has waited for the device, by `file:line` and reason.
        like_mps: Whether to also refuse what Apple's GPUs are known to lack: float64 and `ndtri`.
    """

    like_mps = False

    def __init__(self) -> None:
        self.waits: Counter[tuple[str, str]] = Counter()

    def note_wait(self, reason: str) -> None:
        self.waits[current_line(), reason] += 1


ledger = Ledger()


class Rules:
    """The rules for one operator, such as `aten::add.Tensor`."""

    def __init__(self, operator: Any, full_name: str) -> None:
        schema = torch_compat.schema(full_name)
        self.name = schema.name.partition("::")[2]
        self.parameters = [argument.name for argument in schema.arguments]
        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        # In-place and `out=` forms often lack the tag `pointwise`, so all forms are looked at.
        stem = self.name if self.name.endswith("__") else self.name.removesuffix("_")
        family = getattr(torch.ops.aten, stem, operator.overloadpacket)
        forms = [operator, *(getattr(family, form) for form in family.overloads())]
        is_pointwise = any(torch.Tag.pointwise in form.tags for form in forms)
        self._takes_host_scalars = is_pointwise or stem in _TAKING_HOST_SCALARS
        # Only a CUDA build of torch knows which kernels CUDA has. The CPU's attention operators are
        # exempt, because CUDA has attention operators of its own.
        self._missing_on_cuda = (
            torch.version.cuda is not None
            and not torch_compat.has_kernel(full_name, "CUDA", *COMPOSITE_KEYS)
            and "for_cpu" not in self.name
        )

    def enforce(self, arguments: Settings) -> None:
        """Raise if a GPU would refuse this call, and note if the host would have to wait."""
        on_host = [
            (name, tensor)
            for name, value in arguments.items()
            for tensor in tensors_in(value)
            if tensor.is_cpu
        ]
        if self.name in ("copy_", "_to_copy"):
            to_host = leaves_device(arguments) or (
                self.name == "copy_" and arguments["self"].is_cpu
            )
            if (to_host or on_host) and not arguments.get("non_blocking"):
                ledger.note_wait(
                    "a copy to the CPU" if to_host else "a copy to the device without non_blocking"
                )
            return
        for name, tensor in on_host:
            self._check_host_tensor(name, tensor)
        if self._missing_on_cuda or (ledger.like_mps and self.name == "special_ndtri"):
            raise DeviceRuleError(f"{self.name} has no kernel for a GPU")
        if arguments.get("generator") is not None:
            raise DeviceRuleError(f"{self.name} got a CPU generator for a tensor on the device")
        if self.name == "_local_scalar_dense":
            ledger.note_wait("reading a value, as .item() and `if` do")
        elif self._result_depends_on_values(arguments):
            ledger.note_wait(self.name)

    def _check_host_tensor(self, name: str, tensor: Tensor) -> None:
        only_a_template = self.name.endswith("_like") or self.name.startswith("new_")
        is_a_number = self._takes_host_scalars and not tensor.ndim and name not in self.written
        if self.name in _INDEXING and name == "indices":
            ledger.note_wait("an index that is a list, or on the CPU")
        elif not (name in _ARGUMENTS_ON_THE_HOST or only_a_template or is_a_number):
            raise DeviceRuleError(
                f"{self.name} mixes devices: its argument `{name}`, of shape "
                f"{tuple(tensor.shape)}, is on the CPU"
            )

    def _result_depends_on_values(self, arguments: Settings) -> bool:
        if self.name not in _INDEXING:
            return self.name in _WAITING and arguments.get("output_size") is None
        masked = any(is_on_device(i) and i.dtype == torch.bool for i in arguments["indices"])
        # Assigning one value through a mask becomes masked_fill, which needs no count.
        return masked and ("values" not in arguments or arguments["values"].numel() > 1)


def leaves_device(arguments: Settings) -> bool:
    target = arguments.get("device")
    return target is not None and target.type != DEVICE_TYPE
