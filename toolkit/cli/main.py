"""Dispatch to a subcommand. Each is a module with `main(argv)`, imported only when it is used."""

import importlib
import sys
from collections.abc import Sequence

import toolkit
from toolkit.utils import UserError, did_you_mean, exit_status

COMMANDS = {
    "train": ("train", "train, resume or evaluate the model that a config describes"),
    "submit": ("submit", "send a run to Slurm, requeueing it until it is done"),
    "sweep": ("sweep", "run a grid or random search of configs"),
    "compare": ("compare", "tabulate and plot runs"),
    "predict": ("predict", "classify images with a checkpoint"),
    "export": ("export", "write a checkpoint as safetensors, torch.export or ONNX"),
    "preview": ("preview", "draw one augmented batch"),
    "list": ("listing", "show the registered components and the recipes"),
    "new": ("new", "start a plugin project"),
    "check": ("check", "test that a config's components resume and evaluate exactly"),
}


def _usage() -> str:
    lines = [f"  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items()]
    footer = "\n`toolkit COMMAND --help` explains one. Try: toolkit train --config-file quickstart"
    return "\n".join(["usage: toolkit COMMAND ...\n\ncommands:", *lines, footer])


def _dispatch(argv: list[str]) -> int | None:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "--version"):
        print(toolkit.__version__ if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {did_you_mean(name, COMMANDS)}")
    status: int | None = importlib.import_module(f"toolkit.cli.{COMMANDS[name][0]}").main(argv[1:])
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    return exit_status(_dispatch, list(sys.argv[1:] if argv is None else argv))
