"""A hook that keeps the number of the step that has begun in the file $CHAOS_STEP, and prints."""

import os
from pathlib import Path

from toolkit.engine import HOOK_REGISTRY, HookBase
from toolkit.utils import comm


@HOOK_REGISTRY.register(name="chaos_marks")
class Marks(HookBase):
    def before_step(self):
        if comm.is_main_process():
            Path(os.environ["CHAOS_STEP"]).write_text(str(self.trainer.iter))

    def after_step(self):
        print("a user's own line", flush=True)
