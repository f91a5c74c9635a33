"""MkDocs hooks that generate the overview from the README, and the API and command references from the code."""

import argparse
import html
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import export
import sdk
from sdk.cli import build_parser

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages that have no source file in docs/."""
    overview = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")
    files.append(File.generated(config, "index.md", content=overview))
    files.append(File.generated(config, "LICENSE.txt", abs_src_path=str(ROOT / "LICENSE")))
    files.append(File.generated(config, "reference/commands.md", content=render_command_reference()))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Append one mkdocstrings directive per public name to the API page."""
    if page.file.src_uri != "reference/api.md":
        return markdown
    sections = [markdown]
    for package in (sdk, export):
        sections.append(f"## `{package.__name__}`")
        sections += [f"::: {package.__name__}.{name}" for name in package.__all__]
    return "\n\n".join(sections)


def render_command_reference() -> str:
    """Return a Markdown page with each command's usage and options."""
    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    sections = ["# Commands", "Results go to stdout. Progress, log lines and errors go to stderr."]
    for parser in commands.choices.values():
        sections.append(f"## {parser.prog}")
        sections.append(f"{parser.description[0].upper()}{parser.description[1:]}.")
        sections.append(f"```text\n{parser.format_usage()}```")
        rows = [render_option_row(action) for action in parser._actions if action.dest != "help"]
        sections.append("\n".join(["| argument | description |", "|---|---|", *rows]))
    return "\n\n".join(sections)


def render_option_row(action: argparse.Action) -> str:
    """Return the table row of one option or positional argument."""
    names = ", ".join(f"`{name}`" for name in action.option_strings or [action.dest])
    description = html.escape(action.help or "", quote=False).replace("|", "\\|")
    if action.choices:
        description += "; one of " + ", ".join(f"`{choice}`" for choice in action.choices)
    return f"| {names} | {description} |"
