"""The checks that `toolkit train` would make at its start, made now. Importing it imports torch."""

from toolkit.checkpoint.checkpointer import FINAL
from toolkit.config import CfgNode
from toolkit.engine import run_folder
from toolkit.engine.components import resolve_components
from toolkit.engine.resume import config_changes
from toolkit.utils import UserError
from toolkit.utils.file_io import is_url, local_path
from toolkit.utils.run_status import read_status


def checked(cfg: CfgNode) -> CfgNode:
    """`cfg` with its components checked and all of its paths absolute."""
    if not any(run_folder.output_dir(cfg).glob("model_*.pth")):  # or the run has its own by now
        require_file("MODEL.WEIGHTS", cfg.MODEL.WEIGHTS)
    return resolve_components(cfg)


def require_file(name: str, path: str) -> None:
    if path and not is_url(path) and not local_path(path).exists():
        raise UserError(f"{name} is {path}, which does not exist.")


def changes_on_resume(cfg: CfgNode) -> dict[str, str]:
    """How `cfg` differs from the run that it would resume. Raises if that would be refused."""
    folder = run_folder.output_dir(cfg)
    saved = run_folder.read_config(folder) if any(folder.glob("model_*.pth")) else {}
    if not saved:
        return {}
    same = {"OUTPUT_DIR": cfg.OUTPUT_DIR} | ({"SEED": -1} if cfg.SEED == -1 else {})
    return config_changes(saved | same, cfg)


def is_finished(cfg: CfgNode) -> bool:
    """Whether the run in `OUTPUT_DIR` reached its end, whatever config it had."""
    folder = run_folder.output_dir(cfg)
    return read_status(folder).get("state") == "finished" and (folder / FINAL).exists()
