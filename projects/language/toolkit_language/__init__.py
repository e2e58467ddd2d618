"""Text classification and causal language models."""

from . import export  # noqa: F401  (registers the format)
from .causal import CausalLanguageTask
from .classification import TextClassificationTask
from .config import add_config
from .data import standard  # noqa: F401  (registers the datasets)
from .models.gpt import GPT

__all__ = ["GPT", "CausalLanguageTask", "TextClassificationTask", "add_config"]
