"""A MkDocs hook that keeps links which leave docs/ working in the site.

    [the example](../examples/own_schedule.py)    leads to    repository/examples/own_schedule.py.md

A git host shows such a file itself. The site gets a page with the file's text, or with that of each
file in a folder. A link to something that does not exist is left alone, for MkDocs to report.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=[)#])")
LANGUAGES = {".py": "python", ".c": "c", ".h": "c", ".cc": "cpp", ".cpp": "cpp"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [DOCS / page.src_uri for page in files.documentation_pages()]
    while waiting:
        source = waiting.pop()
        for link in LINK.findall(source.read_text()):
            path = (source.parent / link).resolve()
            if _is_outside(path) and not files.get_file_from_path(_page_of(path)):
                files.append(File.generated(config, _page_of(path), content=_shown(path)))
                waiting += [path] if path.suffix == ".md" else []
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = Path(page.file.src_uri)
    source = ROOT.joinpath(*here.parts[1:]) if page.file.generated_by else DOCS / here

    def redirected(link: re.Match[str]) -> str:
        path = (source.parent / link[0]).resolve()
        if not path.exists():
            return link[0]
        there = _page_of(path) if _is_outside(path) else path.relative_to(DOCS)
        return os.path.relpath(there, here.parent)

    return LINK.sub(redirected, markdown)


def _is_outside(path: Path) -> bool:
    return path.exists() and not path.is_relative_to(DOCS)


def _page_of(path: Path) -> str:
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _shown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_file():
        return title + _listing(path)
    inside = sorted(each for each in path.iterdir() if each.suffix in {*LANGUAGES, ".txt", ".md"})
    return title + "".join(f"## `{each.name}`\n\n{_listing(each)}" for each in inside)


def _listing(path: Path) -> str:
    return f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n\n"
