"""The `video` task, which learns to denoise a clip given its caption and its first frame."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode, build_component
from toolkit.data import DATASET_REGISTRY, BatchPlan, TrainLoader
from toolkit.modeling import MODEL_REGISTRY
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.utils import (
    ArgumentParser,
    SampleRequest,
    UserError,
    comm,
    device,
    image_size,
    number,
    seeding,
)

from .base import Base
from .batches import Batch, SeededClips, parts_of
from .codec import Codec, build_codec
from .diffusion import Condition, Diffusion, hint_sources, random_mask
from .media import check_format, tile, write_clip
from .metrics import ClipScores, consistency, correlation
from .previews import SampleWriter
from .records import holds_records
from .sampling import Animator
from .solvers import DDIM, DPM_SOLVER, SOLVER_REGISTRY
from .unet import Denoiser, VideoUNet, frame_by_frame

_KEYS_WITH_FLAGS = ("SCHEDULER", "STEPS", "GUIDANCE", "HINT_GUIDANCE", "NEGATIVE_PROMPT", "FPS")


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
        self.diffusion = self._build_diffusion()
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

    def _build_diffusion(self) -> Diffusion:
        solver = self.build(
            SOLVER_REGISTRY, self.cfg.VIDEO.SAMPLE.SCHEDULER, "VIDEO.SAMPLE.SCHEDULER"
        )
        # Pixel models use DDIM, because only it clips its estimates to the range of pixels.
        return Diffusion(self.base, solver or (DDIM if self.base.pixels else DPM_SOLVER))

    def animators(self) -> dict[str, Animator]:
        """Return the samplers of clips by their metrics' suffix, with `_2d` under `COMPARE_2D`.

        Raises:
            UserError: If there is a negative prompt but no guidance for it to affect.
        """
        models: dict[str, Denoiser] = {"": self.model}
        if self.cfg.VIDEO.COMPARE_2D:
            models["_2d"] = frame_by_frame(self.model)
        return {
            suffix: Animator(model, self.diffusion, self.codec, self.cfg.VIDEO)
            for suffix, model in models.items()
        }

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Declare the flags of `toolkit sample`, whose defaults are in the `VIDEO` keys."""
        add = parser.add_argument
        add("--prompt", "--text", action="append", help="a caption; repeat it for several clips")
        add(
            "--hint",
            "--image",
            action="append",
            default=[],
            help="the first frame, or each key frame",
        )
        add("--mask", type=Path, help="a picture that is white where the hint is to be repainted")
        add("--size", type=image_size, default=self.info["image_size"], help="SIDE or HEIGHTxWIDTH")
        add("--frames", type=number(int, 1, 1024), default=self.cfg.VIDEO.FRAMES, help="in a clip")
        for key in _KEYS_WITH_FLAGS:
            add("--" + key.lower().replace("_", "-"), dest=key, help=f"sets VIDEO.SAMPLE.{key}")

    def write_samples(self, request: SampleRequest) -> None:
        """Write clips side by side in one GIF or MP4 file, for `toolkit sample`."""
        if request.hint and request.HINT_GUIDANCE is not None:
            raise UserError("--hint-guidance is for a generated hint. Leave it or --hint out.")
        is_folder = request.output.is_dir() or not request.output.suffix
        path = request.output / "clips.gif" if is_folder else request.output
        check_format(path.suffix)
        video, amp = self.cfg.VIDEO, self.cfg.SOLVER.AMP
        video.defrost()
        video.FRAMES = request.frames
        for key, value in vars(request).items():
            if key in _KEYS_WITH_FLAGS and value is not None:
                video.SAMPLE[key] = value
        self.diffusion = self._build_diffusion()
        animator, place = self.animators()[""], self.codec.device
        prompts = animator.read_prompts(
            request.prompt or [""], request.hint, request.size, request.mask
        )
        half = amp.ENABLED and place != torch.device("cpu")
        if not half:
            self.float()  # Frozen weights may be stored in a half type.
        dtype = torch.float16 if amp.DTYPE == "float16" else device.half_dtype(place)

        def draw(index: int) -> list[Tensor]:
            seed = seeding.derive_seed(request.seed, index)
            return [animator.follow(prompts[index % len(prompts)], seed)[None]]

        with torch.no_grad(), torch.autocast(place.type, dtype, enabled=half):
            (clips,) = comm.gather_outputs(draw, comm.shard(request.count or len(prompts)))
        if comm.is_main_process():
            write_clip(path, tile(clips, columns=8), video.SAMPLE.FPS)
            print(f"Wrote {path}")

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: Any, key: str) -> SeededClips:
        """Return the clips of one `DATASETS.*` entry: a cache, stored latents or a dataset.

        Raises:
            UserError: If the entry is empty, is a stream, or does not hold clips.
        """
        frames, root = cfg.VIDEO.FRAMES, Path(spec.NAME)
        if spec.NAME not in DATASET_REGISTRY and root.exists():
            is_cache = (root / "settings.json").exists() or not holds_records(root)
            name = "encoded_clips" if is_cache else "stored_latents"
            spec = {"NAME": name, "ARGS": {**spec.ARGS, "root": spec.NAME}}
        split = "train" if key == "DATASETS.TRAIN" else None
        source = build_component(
            DATASET_REGISTRY, spec, key, cfg=cfg, frames=frames, default_split=split
        )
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
        return super().build_train_loader(self.checked(dataset, "DATASETS.TRAIN"), plan)

    def checked(self, dataset: Any, key: str) -> Any:
        """Return `dataset`. Clips that do not fit the base raise a UserError."""
        for part in parts_of(dataset):
            part.check(self.codec)
        return dataset

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterator[dict[str, Any]]:
        """Yield this rank's batches, with each clip's position in the dataset as `positions`."""
        positions = iter(plan.test_shard(len(dataset)))
        for batch in super().build_eval_loader(dataset, plan):
            yield batch | {"positions": torch.tensor([next(positions) for _ in batch["seed"]])}

    # Training

    def loss(self, batch: Any) -> Tensor:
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
        return Condition(
            condition.hint, torch.where(without_caption, self.codec.empty_text, clips.text)
        )

    def _errors(self, clips: Batch, condition: Condition, model: Denoiser) -> Tensor:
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

    def inference(self, batch: Any) -> dict[str, Tensor]:
        """Score each clip, with its whole hint and caption, and the same noise every time.

        Returns:
            A vector of scores for each metric. The losses have one value for each clip.
            `consistency`, `motion` and `hint_match` cover only the clips that are among the
            dataset's first `VIDEO.SAMPLE.SCORED`.
        """
        video = self.cfg.VIDEO
        clips = Batch.from_items(batch, self.codec)
        unhinted = hint_sources(video.FRAMES, video.HINT_SPACING) != torch.arange(video.FRAMES)
        sampled = batch["positions"] < video.SAMPLE.SCORED
        real = self.codec.decode_clips(clips.latents[sampled]) if sampled.any() else None
        scores: dict[str, Tensor] = {}
        for suffix, animator in self.animators().items():
            errors = self._errors(clips, clips.condition(video.HINT_SPACING), animator.model)
            own = {"loss": errors.mean(1)}
            if unhinted.any():
                own["loss_unhinted"] = errors[:, unhinted].mean(1)
            if real is not None:
                made = animator.animate(clips[sampled])
                own |= consistency(made)
                own["hint_match"] = correlation(made[:, 0].float(), real[:, 0].float())
            scores |= {name + suffix: values for name, values in own.items()}
        if real is not None:
            scores |= {f"{name}_real": values for name, values in consistency(real).items()}
        return scores

    def default_evaluators(self) -> list[Any]:
        """Return the evaluator that averages each score over the clips."""
        return [ClipScores()]
