"""A hook that holds a run until a stop signal comes. $GATE lists where: steps, or `start`."""

import os
import time

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.utils import comm, signals


@HOOK_REGISTRY.register(name="gate")
class Gate(HookBase):
    def before_train(self):
        self.hold("start")

    def after_step(self):
        self.hold(str(self.trainer.iter))

    def hold(self, where):
        if where in os.environ.get("GATE", "").split(","):
            comm.synchronize()
            (self.trainer.output_dir / f"at_{where}").touch()
            while not signals.stop_requested():
                time.sleep(0.1)
