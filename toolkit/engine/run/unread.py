"""Warning about config keys that the user set and that no code read."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from toolkit.config import CfgNode, reads
from toolkit.config.plugins import load_plugin, names_looked_up
from toolkit.utils import comm

logger = logging.getLogger(__name__)


class UnreadKeys:
    """Finds unread keys. The keys read so far are saved, so that a resumed run knows them.

    `concerns(key)` returns whether the current command could be expected to read a key.
    """

    def __init__(self, cfg: CfgNode, concerns: Callable[[str], bool] = lambda key: True) -> None:
        self.cfg, self.concerns = cfg, concerns

    def find(self) -> list[str]:
        """Return the unread keys. All ranks must call this, since some keys only rank 0 reads."""
        read = set().union(*comm.all_gather(reads.read_so_far(self.cfg)))
        return list(filter(self.concerns, reads.unread(self.cfg, read)))

    def warn_early(self, task: type) -> None:
        """Warn after the first step, except about keys that a plugin may still read.

        A plugin may read a key only when it samples or evaluates, much later. So if the plugin's
        code looks up a key's name anywhere, the warning for that key waits until the run ends.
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
