"""`toolkit new`."""

import importlib.util
import keyword
import re
import sys
from pathlib import Path

import toolkit
from toolkit.utils import ArgumentParser, UserError

_COPIED = (".py", ".yaml", ".md", ".toml")


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit new",
        description="Write a small installable plugin project, with a config and a test.",
    )
    parser.add_argument("name", help="the new folder; its last part names the package and plugin")
    target = Path(parser.parse_args(argv).name).expanduser()
    name = target.name.lower().replace("-", "_")
    _check(target, name)
    template = _template_folder()
    for source in sorted(template.rglob("*")):
        relative = source.relative_to(template)
        if source.suffix in _COPIED and relative.parts[0] != "build":
            path = target / _renamed(str(relative), name)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_renamed(source.read_text("utf-8"), name), "utf-8")
            except OSError as error:
                raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {target}. In that folder:\n")
    print(f"  pip install -e '.[test]'\n  toolkit train --config-file {name}/smoke\n  pytest")


def _check(target: Path, name: str) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise UserError(
            f"{target.name!r} cannot name a Python package. Use letters, digits, - and _, and "
            "start with a letter."
        )
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Choose another name.")
    from toolkit.config.plugins import installed_plugins

    found = importlib.util.find_spec(name)
    taken = name in (*sys.stdlib_module_names, *installed_plugins(), "configs", "tests")
    if taken or (found and found.origin):
        raise UserError(f"{name} is already the name of a module or plugin. Choose another.")


def _template_folder() -> Path:
    package = Path(toolkit.__file__).parent
    installed = package / "template"
    return installed if installed.is_dir() else package.parent / "projects" / "template"


def _renamed(text: str, name: str) -> str:
    return re.sub(r"(toolkit_)?template", name, text)
