"""The run of `toolkit check` on the stand-in device. It needs a process of its own."""

import collections
import json
import re
from pathlib import Path
from typing import Any

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.utils import device as devices
from toolkit.utils.file_io import write_text

from .probe import FACTS
from .source_line import line_of

_SETTLING_STEPS = 1  # tables and caches may move to the device once

# torch's messages for a tensor on the wrong device, from checks that run before any kernel does.
_WRONG_DEVICE = re.compile(
    "device type tensor to numpy|on the same device|should be the same or input should be"
    "|Input type .* and (weight|bias) type|is on (cpu|CPU), but expected|not at the same device"
)


class _WaitCounter(HookBase):
    """Records the waits for the device between the start of each step and that of the next."""

    def __init__(self, waits: collections.Counter[tuple[str, str]]) -> None:
        self.waits = waits
        self.by_step: list[dict[tuple[str, str], int]] = []

    def before_step(self) -> None:
        if self.trainer.iter > _SETTLING_STEPS:
            self.by_step.append(dict(self.waits))
        self.waits.clear()

    def habitual(self) -> list[str]:
        """Describe the source lines that wait for the device in at least half of the steps."""
        steps = collections.Counter(site for waits in self.by_step for site in waits)
        return [
            f"{line} waits for the device in {count} of {len(self.by_step)} steps ({reason})."
            for (line, reason), count in steps.items()
            if 2 * count >= len(self.by_step)
        ]


def train_on_stand_in(config_file: str, overrides: list[Any]) -> None:
    """Train and evaluate on the stand-in, and write the outcome to the file of facts.

    The file has one key: `fault` if a GPU would refuse the run, `unable` if the stand-in cannot run
    it, or else `waits`, the lines that wait for the device.
    """
    devices.restrict_to_gpus([])
    cfg = load_config(config_file, overrides)
    facts: dict[str, Any] = {}
    try:
        from .stand_in import DeviceRuleError, ledger
    except RuntimeError as error:  # a plugin has claimed torch's one extension device
        facts["unable"] = str(error)
    else:
        counter = _WaitCounter(ledger.waits)

        class Trainer(DefaultTrainer):
            def build_hooks(self) -> list[HookBase]:
                return [counter, *super().build_hooks()]

        try:
            Trainer(cfg).train()
            facts["waits"] = counter.habitual()
        except Exception as error:
            cause = error
            while isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            is_fault = isinstance(cause, DeviceRuleError) or _WRONG_DEVICE.search(str(cause))
            reason = str(cause).strip().partition("\n")[0][:300].rstrip(".")
            facts["fault" if is_fault else "unable"] = f"{line_of(cause)}: {reason}."
    write_text(Path(cfg.OUTPUT_DIR, FACTS), json.dumps(facts))
