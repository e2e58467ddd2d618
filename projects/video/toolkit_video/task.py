"""The `video` task, which learns to denoise a clip given its caption and its first frame."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode, build_component
from toolkit.data import DATASET_REGISTRY, BatchPlan, DatasetLike, MapDataset, TrainLoader
from toolkit.engine import HookBase
from toolkit.evaluation import EvaluatorSpecs
from toolkit.modeling import MODEL_REGISTRY
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.utils import (
    ArgumentParser,
    Info,
    SampleRequest,
    UserError,
    comm,
    device,
    image_size,
    number,
    seeding,
)

from .base import Base
from .batches import Batch, Items, SeededClips, encode_batch, parts_of
from .codec import Codec, build_codec
from .diffusion import Diffusion
from .media import check_format, tile, write_clip
from .metrics import ClipScores, consistency, correlation
from .sampling import Prompts, SampleWriter
from .unet import Denoiser, VideoUNet, frame_by_frame

_KEYS_WITH_FLAGS = ("SCHEDULER", "STEPS", "GUIDANCE", "HINT_GUIDANCE", "NEGATIVE_PROMPT", "FPS")


@TASK_REGISTRY.register("video")
class VideoTask(Task):
    """Trains a `VideoUNet` to denoise clips, as set by the `VIDEO` keys.

    Args:
        cfg: The run's config.
        info: The description of the base model and the frame size, as `describe` returns them.

    Raises:
        UserError: If the `VIDEO` keys conflict with each other, the model or `SOLVER.AMP`.
    """

    model: VideoUNet

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        video = cfg.VIDEO
        if cfg.MODEL.NAME.lower() == "resnet":
            raise UserError("Set MODEL.NAME to a model of clips: inflated_unet or small_unet.")
        half = video.FROZEN_DTYPE != "float32"
        if half and not (video.ONLY_TEMPORAL and cfg.SOLVER.AMP.ENABLED):
            raise UserError(
                f"VIDEO.FROZEN_DTYPE {video.FROZEN_DTYPE} needs VIDEO.ONLY_TEMPORAL and "
                "SOLVER.AMP.ENABLED. Turn both on, or set it to float32."
            )
        if video.SAMPLE.SCORED and video.FRAMES < 2:
            raise UserError("VIDEO.SAMPLE.SCORED compares frames, so it needs VIDEO.FRAMES ≥ 2.")
        self.base = Base(**info["base"])
        self.diffusion = Diffusion(self.base, video)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL, base=self.base)
        self.offer_channels_last(self.model)
        if video.ONLY_TEMPORAL:
            if not self.model.inflated:
                raise UserError("The model has no temporal layers. Set VIDEO.ONLY_TEMPORAL false.")
            self.model.freeze_spatial(getattr(torch, video.FROZEN_DTYPE))

    @cached_property
    def codec(self) -> Codec:
        """The encoder of frames and captions. It is built on first use, on the model's device.

        Raises:
            UserError: If the model works on latents and `VIDEO.BASE` has no `vae/`.
        """
        folder = self.cfg.VIDEO.BASE
        if not (self.base.pixels or Path(folder, "vae").is_dir()):
            raise UserError(f"{folder} has no vae/. If the base has moved, set VIDEO.BASE to it.")
        return build_codec(self.base, folder, device.device_of(self))

    def models(self) -> dict[str, Denoiser]:
        """Return the models to score by their metrics' suffix, with `_2d` under `COMPARE_2D`."""
        if self.cfg.VIDEO.COMPARE_2D:
            return {"": self.model, "_2d": frame_by_frame(self.model)}
        return {"": self.model}

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Declare the flags of `toolkit sample`, whose defaults are in the `VIDEO` keys."""
        add = parser.add_argument
        add("--prompt", "--text", action="append", help="a caption; repeat it for several clips")
        add("--hint", "--image", action="append", default=[], help="the first or each key frame")
        add("--mask", help="a picture that is white where the hint is to be repainted")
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
        video = self.cfg.VIDEO
        amp = self.cfg.SOLVER.AMP
        video.defrost()
        video.FRAMES = request.frames
        for key in _KEYS_WITH_FLAGS:
            if vars(request)[key] is not None:
                video.SAMPLE[key] = vars(request)[key]
        captions = request.prompt or [""]
        place = self.codec.device
        diffusion = Diffusion(self.base, video)
        prompts = Prompts(diffusion, self.codec, captions, request.hint, request.size, request.mask)
        half = amp.ENABLED and place != torch.device("cpu")
        if not half:
            self.float()  # Frozen weights may be stored in a half type.
        dtype = torch.float16 if amp.DTYPE == "float16" else device.half_dtype(place)

        def draw(index: int) -> list[Tensor]:
            return [prompts.animate(self.model, index, seeding.derive_seed(request.seed, index))]

        with torch.no_grad(), torch.autocast(place.type, dtype, enabled=half):
            (clips,) = comm.gather_outputs(draw, comm.shard(request.count or len(captions)))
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
        frames = cfg.VIDEO.FRAMES
        root = Path(spec.NAME)
        if spec.NAME not in DATASET_REGISTRY and root.exists():
            name = "encoded_clips" if (root / "settings.json").exists() else "stored_latents"
            spec = {"NAME": name, "ARGS": {**spec.ARGS, "root": spec.NAME}}
        split = "train" if key == "DATASETS.TRAIN" else None
        source = build_component(
            DATASET_REGISTRY, spec, key, cfg=cfg, frames=frames, default_split=split
        )
        return SeededClips(source, frames, key)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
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
        return {"base": base._asdict(), "image_size": size}

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        """Return the training loader. Clips that do not fit the base raise a UserError."""
        return super().build_train_loader(self.checked(dataset, "DATASETS.TRAIN"), plan)

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Return `dataset`. Clips that do not fit the base raise a UserError."""
        for part in parts_of(dataset):
            part.check(self.codec)
        return dataset

    def build_eval_loader(self, dataset: MapDataset, plan: BatchPlan) -> Iterator[Items]:  # type: ignore[override]
        """Yield this rank's batches, with the position of each one's first clip as `start`."""
        start = plan.test_shard(len(dataset)).start
        for batch in super().build_eval_loader(dataset, plan):
            yield batch | {"start": start}
            start += len(batch["seed"])

    # Training

    def loss(self, batch: Items) -> Tensor:
        """Return the mean squared denoising error, with random masks and caption dropout."""
        clips = encode_batch(batch, self.codec)
        video = self.cfg.VIDEO
        masks = []
        texts = []
        for generator, text in zip(clips.generators("condition"), clips.text, strict=True):
            for_mask, for_caption = torch.rand(2, generator=generator).tolist()
            mask = _random_mask(clips.latents.shape[-2:], generator)
            masks.append(mask & (for_mask < video.MASK_PROB))
            texts.append(self.codec.empty_text if for_caption < video.CAPTION_DROPOUT else text)
        clips = clips._replace(text=torch.stack(texts), hidden=torch.stack(masks))
        return self.diffusion.errors(self.model, clips).mean()

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the optimizer, without weight decay on the temporal convolutions and norms."""
        # Decay would pull the identity kernels towards zero, away from the 2-D model.
        return {"model": OptimizerSpec(self.model, no_decay=["*temporal_conv", "*norm_temporal"])}

    def hooks(self) -> list[HookBase]:
        """Return the hook that writes samples every `VIDEO.SAMPLE.PERIOD`."""
        return [SampleWriter()]

    # Evaluation

    def inference(self, batch: Items) -> dict[str, Tensor]:
        """Score each clip, with its whole hint and caption, and the same noise every time.

        Returns:
            A vector of scores for each metric. The losses have one value for each clip.
            `consistency`, `motion` and `hint_match` cover only the clips that are among the
            dataset's first `VIDEO.SAMPLE.SCORED`.
        """
        clips = encode_batch(batch, self.codec)
        video = self.cfg.VIDEO
        unhinted = torch.arange(video.FRAMES) % (video.HINT_SPACING or video.FRAMES) > 0
        count = max(video.SAMPLE.SCORED - batch["start"], 0)
        first = Batch(clips.latents[:count], clips.text[:count], clips.seeds[:count], self.codec)
        real = self.codec.decode_clips(first.latents) if count else None
        scores: dict[str, Tensor] = {}
        for suffix, model in self.models().items():
            errors = self.diffusion.errors(model, clips)
            own = {"loss": errors.mean(1)}
            if unhinted.any():
                own["loss_unhinted"] = errors[:, unhinted].mean(1)
            if real is not None:
                made = self.diffusion.animate(model, first)
                own |= consistency(made)
                own["hint_match"] = correlation(made[:, 0].float(), real[:, 0].float())
            scores |= {name + suffix: values for name, values in own.items()}
        if real is not None:
            scores |= {f"{name}_real": values for name, values in consistency(real).items()}
        return scores

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the evaluator that averages each score over the clips."""
        return [ClipScores()]


def _random_mask(size: torch.Size, generator: torch.Generator) -> Tensor:
    """Return a mask of a random rectangle or, one time in four, of the whole frame."""
    mask = torch.full(size, bool(torch.rand((), generator=generator) < 0.25))
    spans = (sorted(torch.randint(side, (2,), generator=generator).tolist()) for side in size)
    (top, bottom), (left, right) = spans
    mask[top : bottom + 1, left : right + 1] = True
    return mask
