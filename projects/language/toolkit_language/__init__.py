"""Text classification, causal language models, chat models and preference tuning."""

from . import export  # noqa: F401  (registers the format)
from .causal import CausalLanguageTask
from .classification import TextClassificationTask
from .config import add_config
from .data import standard  # noqa: F401  (registers the datasets)
from .dpo import DirectPreferenceTask
from .models.gpt import GPT
from .preference import PreferenceTask

__all__ = [
    "GPT",
    "CausalLanguageTask",
    "DirectPreferenceTask",
    "PreferenceTask",
    "TextClassificationTask",
    "add_config",
]
