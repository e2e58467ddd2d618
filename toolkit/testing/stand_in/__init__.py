"""A stand-in for a GPU: the device `standin`, which computes on the CPU under a GPU's rules.

Importing this package adds the device to torch for the rest of the process, and `MODEL.DEVICE auto`
then picks it. The package therefore works as a plugin: `PLUGINS toolkit.testing.stand_in`.

The device computes real values. It refuses what CUDA refuses: tensors of two devices in one
operation, `.numpy()`, a CPU generator for its tensors, and operators that CUDA lacks. It has its
own random generator. `ledger` counts, by source line, how often the host would wait for a real GPU.
"""

from .backend import install
from .rules import DeviceRuleError, ledger

__all__ = ["DeviceRuleError", "ledger"]

install()
