"""HSIVI: few-step samplers trained without data. Importing it registers its task and parts."""

from . import schedules, toy, unet_teachers  # noqa: F401
from .config import add_config
from .hierarchy import Hierarchy
from .task import HsiviTask
from .teachers import TEACHER_REGISTRY, Teacher

__all__ = ["TEACHER_REGISTRY", "Hierarchy", "HsiviTask", "Teacher", "add_config"]
