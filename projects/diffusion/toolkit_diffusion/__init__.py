"""Karras (EDM) diffusion. Importing the package registers its task and components."""

from . import networks, noise_scale, schedules  # noqa: F401
from .condition import IMAGE_CONDITION_REGISTRY, Condition
from .config import add_config
from .data import Batch
from .denoiser import Denoiser, build_denoiser, per_sample
from .densities import DENSITY_REGISTRY
from .encoders import ENCODER_REGISTRY
from .extractors import EXTRACTOR_REGISTRY, Extractor
from .generative import GenerativeTask
from .likelihood import log_likelihood
from .noise import Noise
from .samplers import DIFFUSION_SAMPLER_REGISTRY
from .task import DiffusionTask

__all__ = [
    "DENSITY_REGISTRY",
    "DIFFUSION_SAMPLER_REGISTRY",
    "ENCODER_REGISTRY",
    "EXTRACTOR_REGISTRY",
    "IMAGE_CONDITION_REGISTRY",
    "Batch",
    "Condition",
    "Denoiser",
    "DiffusionTask",
    "Extractor",
    "GenerativeTask",
    "Noise",
    "add_config",
    "build_denoiser",
    "log_likelihood",
    "per_sample",
]
