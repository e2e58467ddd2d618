"""The `video` task, which learns to denoise a clip given its caption and its first frame."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.config import CfgNode, build_component
from toolkit.data import DATASET_REGISTRY, BatchPlan, TrainLoader
from toolkit.modeling import MODEL_REGISTRY
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.utils import SampleRequest, UserError

from .base import Base
from .batches import Batch, SeededClips, parts_of
from .cache import EncodedClips
from .codec import Codec, build_codec
from .diffusion import Condition, Denoiser, Diffusion, frame_by_frame, hint_sources, random_mask
from .metrics import ClipScores, consistency, correlation
from .previews import SampleWriter
from .records import holds_records
from .sample_files import write_samples
from .sampling import Animator
from .solvers import DDIM, DPM_SOLVER, SOLVER_REGISTRY, Solver
from .unet import VideoUNet


@TASK_REGISTRY.register(name="video")
class VideoTask(Task):
    """Trains a `VideoUNet` to denoise clips, as set by the `VIDEO` keys.

    Args:
        cfg: The run's config.
        info: The description of the base model and the frame size, as `describe` returns them.

    Raises:
        UserError: If the `VIDEO` keys conflict with each other, the model or `SOLVER.AMP`.
    """

    model: VideoUNet

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self._check_settings()
        self.base = Base(**info["base"])
        self.diffusion = Diffusion(self.base, self.solver(cfg.VIDEO.SAMPLE.SCHEDULER))
        # Refuse a bad number of steps now, and not when the first sample is drawn.
        self.diffusion.timesteps(cfg.VIDEO.SAMPLE.STEPS)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL, base=self.base)
        if cfg.VIDEO.ONLY_TEMPORAL:
            if not self.model.inflated:
                raise UserError("The model has no temporal layers. Set VIDEO.ONLY_TEMPORAL false.")
            self.model.freeze_spatial(getattr(torch, cfg.VIDEO.FROZEN_DTYPE))

    def _check_settings(self) -> None:
        video = self.cfg.VIDEO
        if self.cfg.MODEL.NAME.lower() == "resnet":
            raise UserError("Set MODEL.NAME to a model of clips: inflated_unet or small_unet.")
        half = video.FROZEN_DTYPE != "float32"
        if half and not (video.ONLY_TEMPORAL and self.cfg.SOLVER.AMP.ENABLED):
            raise UserError(
                f"VIDEO.FROZEN_DTYPE {video.FROZEN_DTYPE} needs VIDEO.ONLY_TEMPORAL and "
                "SOLVER.AMP.ENABLED. Turn both on, or set it to float32."
            )
        if video.SAMPLE.SCORED and video.FRAMES < 2:
            raise UserError("VIDEO.SAMPLE.SCORED compares frames, so it needs VIDEO.FRAMES ≥ 2.")

    @functools.cached_property
    def codec(self) -> Codec:
        """The encoder of frames and captions. It is built on first use, on the model's device.

        Raises:
            UserError: If the model works on latents and `VIDEO.BASE` has no `vae/`.
        """
        folder = self.cfg.VIDEO.BASE
        if not (self.base.pixels or Path(folder, "vae").is_dir()):
            raise UserError(f"{folder} has no vae/. If the base has moved, set VIDEO.BASE to it.")
        return build_codec(self.base, folder, next(self.parameters()).device)

    def solver(self, spec: Any, key: str = "VIDEO.SAMPLE.SCHEDULER") -> Solver:
        """Return the scheduler that the component `spec` names. Error messages cite `key`."""
        # Pixel models use DDIM, because only it clips its estimates to the range of pixels. Runs
        # under RULES 1 use it because they began when there was no other solver.
        usual = DDIM if self.base.pixels or self.cfg.RULES == 1 else DPM_SOLVER
        return build_component(SOLVER_REGISTRY, spec, key) or usual

    def animator(self, flat: bool = False, **changes: Any) -> Animator:
        """Return a sampler of clips, set up from `VIDEO.SAMPLE`.

        Args:
            flat: Whether to run only the 2-D layers, frame by frame.
            **changes: Settings that override the config: any of `diffusion`, `steps`, `guidance`,
                `hint_spacing`, `negative_prompt` and `hint_guidance`.

        Raises:
            UserError: If there is a negative prompt but no guidance for it to affect.
        """
        sample = self.cfg.VIDEO.SAMPLE
        settings = {
            "diffusion": self.diffusion,
            "steps": sample.STEPS,
            "guidance": sample.GUIDANCE,
            "hint_spacing": self.cfg.VIDEO.HINT_SPACING,
            "negative_prompt": sample.NEGATIVE_PROMPT,
            "hint_guidance": None if sample.HINT_GUIDANCE == "auto" else sample.HINT_GUIDANCE,
        }
        return Animator(self._denoiser(flat), codec=self.codec, **settings | changes)

    def write_samples(self, request: SampleRequest) -> None:
        """Write clips side by side in one GIF or MP4 file, for `toolkit sample`."""
        write_samples(self, request)

    def _denoiser(self, flat: bool) -> Denoiser:
        return frame_by_frame(self.model) if flat else self.model

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: Any, key: str) -> SeededClips:
        """Return the clips of one `DATASETS.*` entry: a cache, stored latents or a dataset.

        Raises:
            UserError: If the entry is empty, is a stream, or does not hold clips.
        """
        frames = cfg.VIDEO.FRAMES
        if spec.NAME not in DATASET_REGISTRY and Path(spec.NAME).exists():
            root = Path(spec.NAME)
            if (root / "settings.json").exists() or not holds_records(root):
                return SeededClips(EncodedClips(root, frames), frames, key)
            spec = {"NAME": "stored_latents", "ARGS": {**spec.ARGS, "root": spec.NAME}}
        source = build_component(DATASET_REGISTRY, spec, key, cfg=cfg, frames=frames)
        return SeededClips(source, frames, key)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Return the base model's configs as `base`, and the frames' size as `image_size`.

        Raises:
            UserError: If the parts of `DATASETS.TRAIN` differ in size or encoding.
        """
        forms = {part.form for part in parts_of(dataset)}
        if len(forms) > 1:
            raise UserError(
                "The parts of DATASETS.TRAIN differ in size or encoding. Make them alike."
            )
        _, channels, *size = forms.pop()
        base = Base.read(Path(cfg.VIDEO.BASE)) if cfg.VIDEO.BASE else Base.for_pixels(channels)
        return {"base": dataclasses.asdict(base), "image_size": size}

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        """Return the training loader. Clips that do not fit the base raise a UserError."""
        for part in parts_of(dataset):
            part.check(self.codec)
        return super().build_train_loader(dataset, plan)

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Return a split's datasets by name. Clips that do not fit the base raise a UserError."""
        datasets = super().build_eval_datasets(split)
        for dataset in datasets.values():
            dataset.check(self.codec)
        return datasets

    # Training

    def loss(self, batch: Any) -> torch.Tensor:
        """Return the mean squared denoising error, with random masks and caption dropout."""
        clips = Batch.from_items(batch, self.codec)
        return self._errors(clips, self._training_condition(clips), self.model).mean()

    def _training_condition(self, clips: Batch) -> Condition:
        video, (height, width) = self.cfg.VIDEO, clips.latents.shape[-2:]
        masks, dropped = [], []
        for generator in clips.generators("condition"):
            for_mask, for_caption = torch.rand(2, generator=generator).tolist()
            masks.append(random_mask(height, width, generator) & (for_mask < video.MASK_PROB))
            dropped.append(for_caption < video.CAPTION_DROPOUT)
        condition = clips.condition(video.HINT_SPACING, torch.stack(masks))
        without_caption = (
            torch.tensor(dropped).to(clips.text.device, non_blocking=True).view(-1, 1, 1)
        )
        return Condition(condition.hint, torch.where(without_caption, clips.empty_text, clips.text))

    def _errors(self, clips: Batch, condition: Condition, model: Denoiser) -> torch.Tensor:
        count = self.diffusion.levels
        levels = [torch.randint(count, (), generator=g) for g in clips.generators("level")]
        timesteps = torch.stack(levels).to(clips.latents.device, non_blocking=True)
        return self.diffusion.errors(
            model, clips.latents, clips.noise("loss"), timesteps, condition
        )

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the optimizer, without weight decay on the temporal convolutions and norms."""
        # Decay would pull the identity kernels towards zero, away from the 2-D model.
        return {"model": OptimizerSpec(self.model, no_decay=["*temporal_conv", "*norm_temporal"])}

    def hooks(self) -> list[Any]:
        """Return the hook that writes samples every `VIDEO.SAMPLE.PERIOD`."""
        return [SampleWriter()]

    # Evaluation

    def inference(self, batch: Any) -> dict[str, torch.Tensor]:
        """Score each clip, with its whole hint and caption, and the same noise every time.

        Returns:
            A vector of scores for each metric. The losses have one value for each clip.
            `consistency`, `motion` and `hint_match` cover only the clips that are among the
            dataset's first `VIDEO.SAMPLE.SCORED`.
        """
        video = self.cfg.VIDEO
        clips = Batch.from_items(batch, self.codec)
        unhinted = hint_sources(video.FRAMES, video.HINT_SPACING) != torch.arange(video.FRAMES)
        sampled = batch["index"].cpu() < video.SAMPLE.SCORED
        real = self.codec.decode_clips(clips.latents[sampled]) if sampled.any() else None
        scores: dict[str, torch.Tensor] = {}
        for suffix in ("", "_2d") if video.COMPARE_2D else ("",):
            flat = bool(suffix)
            errors = self._errors(clips, clips.condition(video.HINT_SPACING), self._denoiser(flat))
            own = {"loss": errors.mean(1)}
            if unhinted.any():
                own["loss_unhinted"] = errors[:, unhinted].mean(1)
            if real is not None:
                made = self.animator(flat).animate(clips[sampled])
                own |= consistency(made)
                own["hint_match"] = correlation(made[:, 0].float(), real[:, 0].float())
            scores |= {name + suffix: values for name, values in own.items()}
        if real is not None:
            scores |= {f"{name}_real": values for name, values in consistency(real).items()}
        return scores

    def default_evaluators(self) -> list[Any]:
        """Return the evaluator that averages each score over the clips."""
        return [ClipScores()]
