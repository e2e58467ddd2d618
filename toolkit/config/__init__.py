"""Configs: typed keys, `_BASE_` files, overrides, plugins, and components built by name."""

from .components import build_component
from .defaults import get_cfg
from .lengths import Length, Timeline
from .limits import Count, Limits, NonNegative, Positive, Share
from .loading import load_config
from .node import CfgNode

__all__ = [
    "CfgNode",
    "Count",
    "Length",
    "Limits",
    "NonNegative",
    "Positive",
    "Share",
    "Timeline",
    "build_component",
    "get_cfg",
    "load_config",
]
