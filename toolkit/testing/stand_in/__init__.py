"""A stand-in for a GPU, `standin`, which computes on the CPU but keeps a GPU's rules.

Importing this package adds the device to torch for the rest of the process, and `MODEL.DEVICE auto`
then picks it. So it works as a plugin: `PLUGINS toolkit.testing.stand_in`.

Its values are real. It refuses what CUDA refuses: tensors of two devices in one operation,
`.numpy()`, a CPU generator for its tensors, and operators that CUDA lacks. It has a generator of
its own, and `ledger` counts by source line each time that the host would have to wait for it.
"""

from .backend import install
from .rules import DeviceRuleError, ledger

__all__ = ["DeviceRuleError", "ledger"]

install()
