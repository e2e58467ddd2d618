"""Warning of the keys that a user set and nothing read."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from toolkit.config import CfgNode, reads
from toolkit.config.plugins import load_plugin, names_looked_up
from toolkit.utils import comm

logger = logging.getLogger(__name__)


class UnreadKeys:
    """A part of the saved state, so that a resumed run knows what its earlier starts read.

    Args:
        concerns: whether a key could be expected to matter in this command.
    """

    def __init__(self, cfg: CfgNode, concerns: Callable[[str], bool] = lambda key: True) -> None:
        self.cfg, self.concerns = cfg, concerns

    def find(self) -> list[str]:
        """Every rank must call it, since rank 0 reads keys that the others do not."""
        read = set().union(*comm.all_gather(reads.read_so_far(self.cfg)))
        return list(filter(self.concerns, reads.unread(self.cfg, read)))

    def warn_early(self, task: type) -> None:
        """A plugin may read a key only when it samples or evaluates, long after the first step.

        So if its code so much as looks a key's name up, the verdict waits for the run's end.
        """
        if keys := self.find():
            packages = {kind.__module__.partition(".")[0] for kind in task.__mro__}
            own = [
                sys.modules[name]
                for name in packages - {"toolkit", "torch", "builtins"}
                if name in sys.modules
            ]
            awaited = names_looked_up([*own, *map(load_plugin, self.cfg.PLUGINS)])
            self._warn([key for key in keys if key.rpartition(".")[2] not in awaited])

    def warn(self) -> None:
        self._warn(self.find())

    def _warn(self, keys: list[str]) -> None:
        if keys:
            task = self.cfg.TASK.NAME
            logger.warning(
                "Nothing has read %s, so %s no effect with the task %s and these settings. "
                "Remove %s, or check what %s needs.",
                ", ".join(keys),
                "it has" if len(keys) == 1 else "they have",
                task,
                *(("it", "it") if len(keys) == 1 else ("them", "each")),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"keys_read": sorted(reads.read_so_far(self.cfg))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        reads.mark_read(self.cfg, state.get("keys_read", ()))
