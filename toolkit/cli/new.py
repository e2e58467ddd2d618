"""`toolkit new`."""

import importlib.util
import keyword
import re
import sys
from pathlib import Path

from toolkit.config.plugins import installed_plugins
from toolkit.utils import ArgumentParser, UserError, file_io

_COPIED = (".py", ".yaml", ".md", ".toml")
_TEMPLATE_NAME = re.compile("(toolkit_)?template")


def main(argv: list[str]) -> None:
    parser = ArgumentParser(
        prog="toolkit new",
        description="Write a small installable plugin project, with a config and a test.",
    )
    parser.add_argument("name", help="the new folder; its last part names the package and plugin")
    target = Path(parser.parse_args(argv).name).expanduser()
    name = target.name.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise UserError(
            f"{target.name!r} cannot name a Python package. Use letters, digits, - and _, and "
            "start with a letter."
        )
    found = importlib.util.find_spec(name)
    is_taken = name in (*sys.stdlib_module_names, *installed_plugins(), "configs", "tests")
    if is_taken or (found and found.origin):
        raise UserError(f"{name} is already the name of a module or plugin. Choose another.")
    package = Path(__file__).parents[1]
    template = package / "template"
    if not template.is_dir():  # This is a checkout, and not an installed wheel.
        template = package.parent / "projects/template"
    with file_io.new_folder(target) as draft:
        for source in template.rglob("*"):
            relative = source.relative_to(template)
            if source.suffix in _COPIED and relative.parts[0] != "build":
                text = _TEMPLATE_NAME.sub(name, file_io.read_text(source))
                file_io.write_text(draft / _TEMPLATE_NAME.sub(name, str(relative)), text)
    print(f"Wrote {target}. In that folder:\n")
    print(f"  pip install -e '.[test]'\n  toolkit train --config-file {name}/smoke\n  pytest")
