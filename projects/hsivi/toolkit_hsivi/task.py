"""The `hsivi` task, which trains a few-step sampler from a teacher and without data."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode, build_component
from toolkit.data import BatchPlan, DatasetLike, Datasets
from toolkit.engine import load_task
from toolkit.modeling import pretrained_weights_wanted
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Phase
from toolkit.utils import Info, Results, UserError
from toolkit_diffusion import Batch, GenerativeTask, Noise, add_config

from .hierarchy import Hierarchy, time_grid
from .objective import draw_batch
from .teachers import TEACHER_REGISTRY, Blueprint, Teacher


@TASK_REGISTRY.register("hsivi")
class HsiviTask(GenerativeTask):
    """Trains a few-step sampler from a diffusion model, by HSIVI (Yu et al., 2023).

    HSIVI is hierarchical semi-implicit variational inference, here with score matching.

    Args:
        cfg: The run's config.
        info: Facts about the teacher, as `describe` returns them.

    Attributes:
        model: The sampler phi, with its learned noise scales.
        auxiliary: The network f, which learns the noise prediction of phi's own marginals.
        teacher: The frozen diffusion model.

    Raises:
        UserError: If the teacher or `HSIVI.WARM_START` cannot be used, if there are more steps than
            the teacher's schedule allows, or if a `SAMPLING` key for diffusion solvers is set.
    """

    model: Hierarchy
    needs_data = False

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        # These keys exist because the diffusion project is loaded, but would have no effect.
        defaults = CfgNode()
        add_config(defaults)
        for name in "SAMPLER", "STEPS", "RHO", "GUIDANCE":
            if cfg.SAMPLING[name] != defaults.SAMPLING[name]:
                raise UserError(
                    f"SAMPLING.{name} does not apply to HSIVI, whose sampler is fixed by training. "
                    "See HSIVI.NUM_STEPS and HSIVI.TEACHER.ARGS.guidance."
                )
        keys = cfg.HSIVI
        fresh = pretrained_weights_wanted()
        self.teacher = _build_teacher(cfg, None if fresh else info["teacher"])
        self.model = self._hierarchy(self.teacher.student(), keys.NUM_STEPS, "NUM_STEPS", keys.ETA)
        self.auxiliary = self.teacher.student()
        for network in self.model, self.auxiliary, self.teacher:
            self.offer_channels_last(network)
        # The DDIM baselines wrap the teacher. A dict keeps them from becoming submodules.
        self._baselines = {
            steps: self._hierarchy(self.teacher, steps, "DDIM_STEPS", 0)
            for steps in keys.DDIM_STEPS
        }
        if keys.WARM_START and fresh:
            self._warm_start(keys.WARM_START)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Return the teacher's sample shape, classes and blueprint, since there is no dataset.

        Raises:
            UserError: If `DATASETS.TRAIN` is set.
        """
        if dataset is not None:
            raise UserError("HSIVI reads no training data. Remove DATASETS.TRAIN.")
        teacher = _build_teacher(cfg)
        channels, *size = teacher.shape
        return {
            "in_channels": channels,
            "image_size": size,
            "classes": teacher.classes,
            "teacher": teacher.blueprint,
        }

    def _hierarchy(self, network: nn.Module, steps: int, key: str, eta: float) -> Hierarchy:
        keys = self.cfg.HSIVI
        schedule = self.teacher.alpha_bars
        if steps >= len(schedule):
            raise UserError(
                f"HSIVI.{key} is {steps}, but the teacher's schedule has room for 1 to "
                f"{len(schedule) - 1} steps."
            )
        times = time_grid(keys.SKIP_TYPE, steps + 1, len(schedule))
        return Hierarchy(
            network, schedule, times, self.shape, eta, keys.GAMMA_PER_LAYER, keys.GAMMA_PER_ELEMENT
        )

    def _warm_start(self, checkpoint: str) -> None:
        other = load_task(checkpoint)
        if not isinstance(other, HsiviTask):
            raise UserError(
                f"HSIVI.WARM_START: {checkpoint} holds a {other.cfg.TASK.NAME} task, not an HSIVI "
                "sampler. A diffusion model belongs in HSIVI.TEACHER."
            )
        try:
            self.model.load_state_dict(other.model.state_dict())
            self.auxiliary.load_state_dict(other.auxiliary.state_dict())
        except RuntimeError:
            raise UserError(
                "HSIVI.WARM_START has other weights than this run. Both need the same teacher "
                "and the same GAMMA_PER_LAYER and GAMMA_PER_ELEMENT. NUM_STEPS can differ only "
                "without GAMMA_PER_LAYER."
            ) from None

    def train(self, mode: bool = True) -> Self:
        """Set the task's mode, but keep its networks in eval mode.

        With dropout, a layer's output would no longer be Gaussian.
        """
        super().train(False)
        self.training = mode
        return self

    # Training

    def phases(self) -> list[Phase]:
        """Return the phases `phi`, which runs every `HSIVI.F_LEARNING_TIMES` steps, and `f`.

        Raises:
            UserError: If `HSIVI.ETA` is 0, or if `DISTRIBUTED.FSDP` is set.
        """
        keys = self.cfg.HSIVI
        if keys.ETA == 0:
            raise UserError("HSIVI.ETA must be above 0 to train: the loss divides by the noise.")
        if self.cfg.DISTRIBUTED.FSDP:  # Ranks make different numbers of network calls.
            raise UserError("HSIVI cannot be sharded. Set DISTRIBUTED.FSDP false.")
        return [
            Phase("phi", self.phi_loss, ["model"], every=keys.F_LEARNING_TIMES),
            Phase("f", self.f_loss, ["f"]),
        ]

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the optimizers `model` (phi, from `SOLVER`) and `f` (from `HSIVI.F_*`)."""
        keys = self.cfg.HSIVI
        return {
            "model": OptimizerSpec(self.model, no_decay=["log_gamma"]),
            "f": OptimizerSpec(
                self.auxiliary, keys.F_LR, keys.F_WEIGHT_DECAY, keys.F_OPTIMIZER, keys.F_SCHEDULER
            ),
        }

    def phi_loss(self, count: int) -> Tensor:
        """Return the sampler's mean loss on `count` new samples. It can be negative."""
        draw = draw_batch(self.model, count, len(self.classes), self.cfg.HSIVI)
        # The gradient must pass through both f and the teacher into the layer's output.
        wanted = self.teacher(*draw.inputs)
        gap = self.auxiliary(*draw.inputs) - wanted
        return draw.mean(2 * gap * (draw.target - wanted) - gap.square())

    def f_loss(self, count: int) -> Tensor:
        """Return the auxiliary network's mean loss on `count` new samples."""
        with torch.no_grad():
            draw = draw_batch(self.model, count, len(self.classes), self.cfg.HSIVI)
        return draw.mean((self.auxiliary(*draw.inputs) - draw.target).square())

    # Sampling

    def generate(self, noise: Noise, conditions: Batch) -> Tensor:
        """Generate samples (B, C, H, W) with `HSIVI.NUM_STEPS` network calls."""
        labels = conditions["label"].to(self.device) if self.classes else None
        return self.model.sample(noise, labels)

    def evaluate(
        self, datasets: Datasets, plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Score the sampler. The final evaluation also scores the teacher under DDIM.

        Each count in `HSIVI.DDIM_STEPS` adds the results `<dataset>_ddim<steps>`, which use the
        same noise and classes as the sampler.
        """
        results = super().evaluate(datasets, plan, output_dir)
        trained = self.model
        if not output_dir:
            return results
        try:
            for steps, ddim in self._baselines.items():
                self.model = ddim.to(self.device)
                renamed = {f"{name}_ddim{steps}": dataset for name, dataset in datasets.items()}
                results |= super().evaluate(renamed, plan, output_dir)
        finally:
            self.model = trained
        return results


def _build_teacher(cfg: CfgNode, blueprint: Blueprint | None = None) -> Teacher:
    spec = cfg.HSIVI.TEACHER
    teacher = build_component(TEACHER_REGISTRY, spec, "HSIVI.TEACHER", cfg=cfg, blueprint=blueprint)
    return teacher.eval().requires_grad_(False)
