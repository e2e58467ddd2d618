"""Per-epoch seeding."""

from toolkit.utils import seeding

from .base import HookBase


class EpochSeeding(HookBase):
    """Seeds the global generators from (seed, epoch, rank), so each rank draws different noise."""

    def before_epoch(self) -> None:
        plan = self.trainer.plan
        seeding.seed_all(seeding.derive_seed(plan.seed, "epoch", self.trainer.epoch, plan.rank))
