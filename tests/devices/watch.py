"""A plugin for any recipe. WATCH_STOP=N sends SIGTERM in step N; WATCH_WAITS=1 forbids waiting."""

import os
import signal

import torch

from toolkit.engine import HOOK_REGISTRY, HookBase

QUIET_STEPS = (2, 4)  # from the start of the first to the start of the second


@HOOK_REGISTRY.register(name="watch")
class Watch(HookBase):
    def before_step(self):
        step = self.trainer.iter
        if os.environ.get("WATCH_WAITS") == "1" and step in QUIET_STEPS:
            self._forbid_waits(step == QUIET_STEPS[0])
        if os.environ.get("WATCH_STOP") == str(step):
            os.kill(os.getpid(), signal.SIGTERM)

    def _forbid_waits(self, forbidden):
        if self.trainer.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if forbidden else "default")
        elif self.trainer.device.type == "standin":
            from toolkit.testing.stand_in import ledger

            assert forbidden or not ledger.waits, ledger.waits
            ledger.waits.clear()
