"""The hooks that `mkdocs.yml` names. They complete `docs/` with the pages from `manual/`."""

import posixpath
import re
from pathlib import Path
from typing import Any

from manual import links, reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page


def on_config(config: MkDocsConfig) -> None:
    """List the generated pages in `nav`."""
    _extend_sections(config.nav or [], list(reference.generated_pages()))


def _extend_sections(entries: list[Any], generated: list[str]) -> None:
    """Add the generated pages of each folder `NAME/` to the section that holds `NAME.md`."""
    for entry in list(entries):
        (target,) = entry.values() if isinstance(entry, dict) else [entry]
        if isinstance(target, list):
            _extend_sections(target, generated)
        else:
            entries += [uri for uri in generated if f"{posixpath.dirname(uri)}.md" == target]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the generated pages, and every file outside `docs/` that a page links to."""
    for uri, text in reference.generated_pages().items():
        files.append(File.generated(config, uri, content=text))
    pages = [Path(config.docs_dir, file.src_uri) for file in files.documentation_pages()]
    written = [page for page in pages if page.exists()]
    for path in links.linked_from_outside_docs(written):
        file = File.generated(config, links.site_uri(path), content=links.site_content(path))
        if path.suffix != ".md":
            file.inclusion = InclusionLevel.NOT_IN_NAV
        files.append(file)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point a written page's links at the site, and fill in its generated part if it has one."""
    if not page.file.generated_by:
        path = Path(config.docs_dir, page.file.src_uri)
        markdown = reference.fill_in(links.relinked(markdown, path))
    return re.sub(r"^\|.*", _unescape_bars_in_code, markdown, flags=re.MULTILINE)


def _unescape_bars_in_code(row: re.Match[str]) -> str:
    """In a table's code, GitHub needs a backslash before a bar, and MkDocs would show it."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])
