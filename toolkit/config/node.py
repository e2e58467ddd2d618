"""The class of a config and of all its sections."""

from collections.abc import Sequence

from toolkit.utils import StrPath

from .merging import merge_file, merge_overrides
from .section import Section


class CfgNode(Section):
    """A config, or a section of one. It extends yacs's `CfgNode`.

    Assigning to an existing key converts and checks the value. Assigning to a new key declares the
    key, with the type of the value; `define` does the same with a description and limits. A section
    with the keys `NAME` and `ARGS` is a component. Lists are stored as tuples.

    Args:
        init_dict: Keys to declare, with their defaults. A nested dict becomes a section.
        new_allowed: Whether files and overrides may add keys to this section.
    """

    def merge_from_file(self, cfg_filename: StrPath) -> None:
        """Merge a YAML file or a recipe, after its plugins' keys and its `_BASE_` files.

        If `OUTPUT_DIR` is still empty afterwards, it is set to `output/<recipe name>`.

        Args:
            cfg_filename: The path or URL of a YAML file, or the name of a recipe.

        Raises:
            UserError: If a file or plugin is not found, a file is not valid YAML, a key does not
                exist, or a value does not fit its key.
            AttributeError: If the config is frozen.
        """
        merge_file(self, cfg_filename)

    def merge_from_list(self, cfg_list: Sequence[object]) -> None:
        """Merge overrides, as they would be given on the command line.

        Args:
            cfg_list: `[KEY, VALUE, ...]`, in which a pair may also be one string `KEY=VALUE`. A key
                is a dotted path, such as `SOLVER.BASE_LR`.

        Raises:
            UserError: If a key does not exist or has no value, or a value does not fit its key.
            AttributeError: If the config is frozen.
        """
        merge_overrides(self, cfg_list)
