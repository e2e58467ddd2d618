"""Karras (EDM) diffusion. Importing the package registers its task and components."""

from . import networks, noise_scale, schedules  # noqa: F401
from .blueprint import build_denoiser
from .condition import Condition
from .config import add_config
from .data import Batch
from .denoiser import Denoiser, per_sample
from .densities import DENSITY_REGISTRY
from .encoders import ENCODER_REGISTRY, IMAGE_CONDITION_REGISTRY
from .generative import GenerativeTask
from .likelihood import log_likelihood
from .metrics.extractors import EXTRACTOR_REGISTRY, Extractor
from .samplers import DIFFUSION_SAMPLER_REGISTRY, Noise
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
