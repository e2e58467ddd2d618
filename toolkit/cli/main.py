"""Dispatch to a subcommand. Each is a module with `main(argv)`, imported only when it is used."""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

import toolkit
from toolkit.utils import UserError, did_you_mean, exit_status

ENTRY_POINT_GROUP = "toolkit.commands"

COMMANDS = {
    "train": ("train", "train, resume or evaluate the model that a config describes"),
    "submit": ("submit", "send a run to Slurm, requeueing it until it is done"),
    "sweep": ("sweep", "run a grid or random search of configs"),
    "compare": ("compare", "tabulate and plot runs"),
    "predict": ("predict", "classify images with a checkpoint"),
    "sample": ("sample", "draw images or clips from a generative model's checkpoint"),
    "export": ("export", "write a checkpoint as safetensors, torch.export or ONNX"),
    "preview": ("preview", "draw one augmented batch"),
    "list": ("listing", "show the registered components and the recipes"),
    "new": ("new", "start a plugin project"),
    "check": ("check", "audit a config's components: resume, processes, chunks, devices"),
}


def _added_commands() -> dict[str, importlib.metadata.EntryPoint]:
    """The commands of installed plugins, none of which is imported. They cannot replace ours."""
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: point for point in points if point.name not in COMMANDS}


def _usage() -> str:
    lines = [f"  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items()]
    if added := _added_commands():
        lines += ["\nfrom plugins:", *(f"  {name}" for name in sorted(added))]
    footer = "\n`toolkit COMMAND --help` explains one. Try: toolkit train --config-file quickstart"
    return "\n".join(["usage: toolkit COMMAND ...\n\ncommands:", *lines, footer])


def run(argv: Sequence[str]) -> int | None:
    """Run a command line such as `["sample", "model_final.pth"]`, and let its errors rise."""
    name, *words = argv or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(toolkit.__version__ if name == "--version" else _usage())
        return 0
    if name in COMMANDS:
        command = importlib.import_module(f"toolkit.cli.{COMMANDS[name][0]}").main
    elif name in (added := _added_commands()):
        command = added[name].load()
    else:
        raise UserError(
            f"There is no command {name!r}. {did_you_mean(name, [*COMMANDS, *added], 30)}"
        )
    status: int | None = command(words)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    return exit_status(run, list(sys.argv[1:] if argv is None else argv))
