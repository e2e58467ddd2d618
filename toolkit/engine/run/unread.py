"""Warning of the keys that a user set and nothing read."""

import logging
from collections.abc import Callable
from typing import Any

from toolkit.config import CfgNode, reads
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

    def warn(self, finished: bool) -> None:
        if keys := self.find():
            task = self.cfg.TASK.NAME
            logger.warning(
                "Nothing has read %s%s, so %s no effect with the task %s and these settings. "
                "Remove %s, or check what %s needs.",
                ", ".join(keys),
                "" if finished else " so far",
                "it has" if len(keys) == 1 else "they have",
                task,
                *(("it", "it") if len(keys) == 1 else ("them", "each")),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"keys_read": sorted(reads.read_so_far(self.cfg))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        reads.mark_read(self.cfg, state.get("keys_read", ()))
