"""Training a denoiser on images."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    DatasetLike,
    Datasets,
    LabelledImages,
    MapLoader,
    TrainLoader,
    describe_images,
    index_of,
)
from toolkit.modeling import MODEL_REGISTRY
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Phase
from toolkit.utils import (
    ArgumentParser,
    Info,
    Results,
    SampleRequest,
    UserError,
    comm,
    number,
    require,
    signature_of,
)

from .augmentation import augment, draw_augmentations
from .condition import IMAGE_CONDITION_REGISTRY, Condition
from .data import Batch, Examples
from .denoiser import Denoiser, build_denoiser
from .densities import DENSITY_REGISTRY
from .encoders import ENCODER_REGISTRY
from .generative import WHOLE_IMAGES, GenerativeTask, in_batches
from .likelihood import log_likelihood
from .noise import Noise, paired_noise, sample_noise
from .pictures import to_uint8
from .samplers import DIFFUSION_SAMPLER_REGISTRY, karras_sigmas

_MEASURED_IMAGES = 512
_NEEDED_ARGUMENTS = {
    "num_classes": "CLASS_CONDITIONAL",
    "condition_channels": "IMAGE_CONDITION",
    "token_width": "ENCODER",
    "augmented": "AUGMENT_PROB",
}


@TASK_REGISTRY.register("diffusion")
class DiffusionTask(GenerativeTask):
    """Trains `MODEL` as the network of a Karras denoiser, as set by the `DIFFUSION` keys.

    Args:
        cfg: The run's config.
        info: Facts about the training data, including `sigma_data`, as `describe` returns them.

    Attributes:
        model: The `Denoiser`.
        blueprint: The argument with which `build_denoiser` builds another denoiser of this design.

    Raises:
        UserError: If the `DIFFUSION` and `SAMPLING` keys conflict, or if `MODEL` does not take the
            arguments that they need.
    """

    model: Denoiser

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        keys = cfg.DIFFUSION
        self.encoder = self.build(ENCODER_REGISTRY, keys.ENCODER, "DIFFUSION.ENCODER")
        self.image_condition = self.build(
            IMAGE_CONDITION_REGISTRY, keys.IMAGE_CONDITION, "DIFFUSION.IMAGE_CONDITION"
        )
        token_width = condition_channels = 0
        if self.encoder:
            self.reads.add(self.encoder.reads)
            token_width = self.encoder.width
        if self.image_condition:
            self.reads.add("source")
            condition_channels = self.image_condition(torch.zeros(1, *self.shape)).shape[1]
        channels, *size = self.shape
        facts = {
            "in_channels": channels,
            "image_size": size,
            "out_channels": channels + keys.LEARNED_VARIANCE,
            "num_classes": len(self.classes),
            "condition_channels": condition_channels,
            "token_width": token_width,
            "augmented": keys.AUGMENT_PROB > 0,
        }
        self.blueprint = {
            "network": {"NAME": cfg.MODEL.NAME, "ARGS": json.loads(json.dumps(cfg.MODEL.ARGS))},
            "facts": facts,
            "denoiser": {
                "sigma_data": info["sigma_data"],
                "weighting": keys.WEIGHTING,
                "learned_variance": keys.LEARNED_VARIANCE,
                "channel_weights": list(keys.CHANNEL_WEIGHTS),
            },
        }
        self._check_keys()
        _check_network(cfg.MODEL.NAME, facts)
        self.model = build_denoiser(cfg, self.blueprint)
        self.offer_channels_last(self.model)
        self.density = self.build(
            DENSITY_REGISTRY,
            keys.DENSITY,
            "DIFFUSION.DENSITY",
            sigma_data=info["sigma_data"],
            sigma_min=keys.SIGMA_MIN,
            sigma_max=keys.SIGMA_MAX,
        )
        self.sampler = self.build(
            DIFFUSION_SAMPLER_REGISTRY, cfg.SAMPLING.SAMPLER, "SAMPLING.SAMPLER"
        )

    def _check_keys(self) -> None:
        cfg = self.cfg
        keys = cfg.DIFFUSION
        if keys.SIGMA_MIN >= keys.SIGMA_MAX:
            raise UserError("DIFFUSION.SIGMA_MIN must be lower than DIFFUSION.SIGMA_MAX.")
        if cfg.SAMPLING.GUIDANCE != 1 and not (self.reads and keys.CONDITION_DROPOUT):
            raise UserError(
                "SAMPLING.GUIDANCE needs a model that is trained with a condition and with "
                "DIFFUSION.CONDITION_DROPOUT above 0. Set it to 1."
            )
        interval = list(cfg.SAMPLING.GUIDANCE_INTERVAL)
        if interval and (
            len(interval) != 2
            or max(interval[0], keys.SIGMA_MIN) >= min(interval[1], keys.SIGMA_MAX)
        ):
            raise UserError(
                f"SAMPLING.GUIDANCE_INTERVAL is {interval}. Give a lower and a higher noise level, "
                f"such as [0, 5], that overlap sampling's {keys.SIGMA_MIN} to {keys.SIGMA_MAX}."
            )
        weights = list(keys.CHANNEL_WEIGHTS)
        if weights and (len(weights) != self.shape[0] or not any(weights)):
            raise UserError(
                f"DIFFUSION.CHANNEL_WEIGHTS is {weights}. Give one weight for each of the images' "
                f"{self.shape[0]} channel(s), not all of them 0."
            )

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Return the images' size, channels and decoding, `sigma_data`, and any classes.

        Raises:
            UserError: If `DIFFUSION.SIGMA_DATA` is `auto` and cannot be measured, or if
                `DIFFUSION.CLASS_CONDITIONAL` is set and the data has no classes.
        """
        spec = describe_images(cfg, dataset, WHOLE_IMAGES)
        index = index_of(dataset)
        sigma_data = cfg.DIFFUSION.SIGMA_DATA
        if sigma_data == "auto" and index.size:
            rows = np.unique(np.linspace(0, index.size - 1, _MEASURED_IMAGES, dtype=int))
            images = Examples(dataset, spec).batch(rows.tolist())["image"]
            sigma_data = round(float(images.numpy().std(dtype=float)), 4)
        if sigma_data in ("auto", 0):
            raise UserError(
                "DIFFUSION.SIGMA_DATA cannot be measured on a stream or on blank images. Set it; "
                "0.5 suits most photos."
            )
        info = spec.to_info() | {"sigma_data": sigma_data}
        if cfg.DIFFUSION.CLASS_CONDITIONAL:
            info["classes"] = index.classes
            if not index.classes:
                raise UserError(
                    "DIFFUSION.CLASS_CONDITIONAL is on, but DATASETS.TRAIN has no classes. Give "
                    "each class a subfolder, or turn it off."
                )
        return info

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Also raise a UserError if `dataset` lacks source images that the model needs."""
        is_paired = self.cfg.DIFFUSION.IMAGE_CONDITION.NAME.lower() == "paired"
        if is_paired and not index_of(dataset).fact("source"):
            raise UserError(f"{key} has no source images to condition on. Use paired_images.")
        return super().checked(dataset, key)

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        """Return the training loader, whose batches are a `Batch` if they need captions or sources.

        Raises:
            UserError: If captions or source images are combined with `INPUT.AUGMENTATIONS` or
                `DATASETS.CACHE`.
        """
        dataset = self.checked(dataset, "DATASETS.TRAIN")
        if "text" in self.reads or ("source" in self.reads and index_of(dataset).fact("source")):
            if self.cfg.INPUT.AUGMENTATIONS or self.cfg.DATASETS.CACHE:
                raise UserError(
                    "INPUT.AUGMENTATIONS and DATASETS.CACHE do not work with captions or source "
                    "images. Remove them; DIFFUSION.AUGMENT_PROB does augment these."
                )
            return MapLoader(Examples(dataset, self.spec), plan, self.build_sampler(dataset))
        return super().build_train_loader(dataset, plan)

    # Training

    def phases(self) -> list[Phase]:
        """Return the training phase, which refuses accumulation if `PAIR_NOISE` is set."""
        return [Phase("train", self.loss, splittable=not self.cfg.DIFFUSION.PAIR_NOISE)]

    def loss(self, batch: Batch | LabelledImages) -> Tensor:
        """Return the mean denoising loss of a `Batch`, or of `(images, labels)`.

        The images are (B, C, H, W) in [-1, 1].
        """
        keys = self.cfg.DIFFUSION
        device = self.device
        parts = {**batch} if isinstance(batch, dict) else {"image": batch[0], "label": batch[1]}
        count = len(parts["image"])
        augmentation = None
        if keys.AUGMENT_PROB:
            draws = draw_augmentations(count, keys.AUGMENT_PROB, device)
            for name in {"image", "source"} & set(parts):
                parts[name], augmentation = augment(parts[name], draws)
        images = parts["image"]
        condition = self._encode(parts, augmentation)
        if condition.can_guide:
            unlucky = torch.rand(count, device=device) < keys.CONDITION_DROPOUT
            condition = condition.dropped(unlucky)
        noise = torch.randn(images.shape, device=device)
        if keys.PAIR_NOISE:
            noise = paired_noise(images, noise)
        uniform = torch.rand(count, device=device)
        if keys.STRATIFIED:
            # Each row of the step draws from its own slice of (0, 1). The step then covers the
            # noise levels evenly, which makes the loss steadier.
            strata = torch.arange(self.rows.start, self.rows.stop, device=device)
            uniform = (strata + uniform) / self.cfg.SOLVER.IMS_PER_BATCH
        return self.model.loss(images, noise, self.density(uniform), condition).mean()

    def _encode(self, batch: Batch, augmentation: Tensor | None = None) -> Condition:
        """Encode the batch's conditions. If it has no source images, its own images are used."""
        parts = dict(batch)
        source = batch.get("source", batch.get("image"))
        labels = image = tokens = padding = None
        if source is not None:
            parts["source"] = source = source.to(self.device)
            image = self.image_condition and self.image_condition(source)
        if self.encoder and self.encoder.reads in parts:
            tokens, padding = self.encoder(parts, self.device)
        if self.classes and "label" in batch:
            labels = batch["label"].to(self.device)
        return Condition(labels, image, tokens, padding, augmentation)

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the optimizer, following the network's `no_weight_decay` and `lr_multipliers`.

        Parameters with fewer than two dimensions never get weight decay.
        """
        spared: set[str] = getattr(self.model.network, "no_weight_decay", set)()
        no_decay = [name for name, value in self.model.named_parameters() if value.ndim < 2]
        no_decay += [f"network.{name}" for name in sorted(spared)]
        factors: dict[str, float] = getattr(self.model.network, "lr_multipliers", dict)()
        multipliers = {f"network.{name}": factor for name, factor in factors.items()}
        return {"model": OptimizerSpec(self.model, lr_multipliers=multipliers, no_decay=no_decay)}

    def input_images(self, batch: Any) -> Tensor:
        """Return the batch's images (B, C, H, W), scaled to [0, 1]."""
        return (batch["image" if isinstance(batch, dict) else 0] + 1) / 2

    def example_inputs(self) -> tuple[Tensor, Tensor]:
        """Return one blank image and its noise level, for counting the model's MACs."""
        return torch.zeros(1, *self.shape, device=self.device), torch.ones(1, device=self.device)

    # Sampling

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Also declare `--steps` and `--guidance`, which stand for the keys in `SAMPLING`."""
        super().add_sample_flags(parser)
        add = parser.add_argument
        keys = self.cfg.SAMPLING
        add("--steps", type=number(int, 1), default=keys.STEPS, help="of the sampler")
        add("--guidance", type=number(float, 0), default=keys.GUIDANCE, help="1 means none")

    def write_samples(self, request: SampleRequest) -> None:
        """Write samples. A condition that is left out takes its null value, if that was trained."""
        for name, flag in ("text", "--text"), ("source", "--image"):
            if name in self.reads and not vars(request)[name]:
                if not self.cfg.DIFFUSION.CONDITION_DROPOUT:
                    raise UserError(f"This model needs {flag}: it was never trained without one.")
                if comm.is_main_process():
                    print(f"No {flag} was given, so the samples are drawn without that condition.")
        self.cfg.defrost()
        self.cfg.SAMPLING.STEPS = request.steps
        self.cfg.SAMPLING.GUIDANCE = request.guidance
        self._check_keys()
        super().write_samples(request)

    def generate(self, noise: Noise, conditions: Batch) -> Tensor:
        """Generate images (B, C, H, W) with the sampler, steps and guidance set in `SAMPLING`."""
        keys = self.cfg.DIFFUSION
        sampling = self.cfg.SAMPLING
        sigmas = karras_sigmas(sampling.STEPS, keys.SIGMA_MIN, keys.SIGMA_MAX, sampling.RHO)
        condition = self._encode(conditions)
        denoise = self.model.guided(condition, sampling.GUIDANCE, sampling.GUIDANCE_INTERVAL)
        return self.sampler(denoise, sigmas[0] * noise(), sigmas, noise)

    # Likelihood

    def build_eval_datasets(self, split: str) -> Datasets:
        """Also raise a UserError if `LIKELIHOOD.COUNT` asks for what cannot be scored."""
        cfg = self.cfg
        if cfg.LIKELIHOOD.COUNT:
            require("scipy", extra="diffusion")
            if cfg.DISTRIBUTED.FSDP:
                raise UserError(
                    "LIKELIHOOD.COUNT does not work with DISTRIBUTED.FSDP. Set it afterwards, with "
                    "--eval-only and DISTRIBUTED.FSDP false."
                )
            if cfg.FID.STATISTICS and not cfg.DATASETS.TEST:
                raise UserError("LIKELIHOOD.COUNT needs images to score. Set DATASETS.TEST.")
        return super().build_eval_datasets(split)

    def evaluate(
        self, datasets: dict[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Return each dataset's FID and KID, and its `bpd` if `LIKELIHOOD.COUNT` is set.

        That is the mean bits per dimension of some images, each under its own conditions and
        without guidance.
        """
        keys = self.cfg.DIFFUSION
        likelihood = self.cfg.LIKELIHOOD

        def score(part: range) -> list[Tensor]:
            batch = self.examples(part, dataset)
            noise = sample_noise(self.cfg.SAMPLING.EVAL_SEED, part, self.shape, self.device)
            # Uniform noise of one grey level is added to each value, so the mean is an upper bound.
            pixels = to_uint8(batch["image"]).to(self.device)
            x = (pixels + torch.erf(noise() / math.sqrt(2)) / 2) / 127.5 - 1
            signs = torch.ones_like(x).copysign(noise())
            denoise = self.model.guided(self._encode(batch))
            tolerance = likelihood.TOLERANCE
            return [log_likelihood(denoise, x, signs, keys.SIGMA_MIN, keys.SIGMA_MAX, tolerance)]

        results = super().evaluate(datasets, plan, output_dir)
        if not likelihood.COUNT:
            return results
        for name, dataset in datasets.items():
            indices = plan.test_shard(min(likelihood.COUNT, len(dataset)))
            (nats,) = comm.gather_outputs(score, in_batches(indices, plan.test_batch_size))
            bits = math.log2(127.5) - float(nats.mean()) / math.prod(self.shape) / math.log(2)
            results[name] |= {"bpd": bits, "num_likelihoods": len(nats)}
        return results


def _check_network(name: str, facts: Info) -> None:
    """Refuse a model that does not take the facts that it would have to read."""
    taken = signature_of(MODEL_REGISTRY.get(name)).parameters
    if "out_channels" not in taken:
        raise UserError(
            f"MODEL {name} is no diffusion network, which takes the argument out_channels. "
            "Choose diffusion_unet, diffusion_transformer or hourglass."
        )
    for argument, key in _NEEDED_ARGUMENTS.items():
        if facts[argument] and argument not in taken:
            raise UserError(f"DIFFUSION.{key} needs a MODEL that takes the argument {argument}.")
