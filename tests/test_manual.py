"""The examples of today's manual, and of the 0.2.0 manual, run unchanged.

`manual_0_2_0/` holds the Python code blocks and `sidelight` command lines of each page of that release. Never edit
them: they stand for users' programs.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sdk.cli import build_parser
from tests import videos

ROOT = Path(__file__).parents[1]
CURRENT_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/manual_0_2_0/*.md"))
SLOW_PAGES = [ROOT / "docs/repair.md"]  # the released tutorial makes the same calls


def read_code(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def list_distinct_programs():
    """Return each page's Python code as a test parameter. Code that both manuals share is run once."""
    pages_by_code = {}
    for page in CURRENT_PAGES + RELEASED_PAGES:
        if code := read_code(page, "python"):
            pages_by_code.setdefault(code, page)
    return [
        pytest.param(code, id=page.relative_to(ROOT).as_posix(), marks=[pytest.mark.slow] if page in SLOW_PAGES else [])
        for code, page in pages_by_code.items()
    ]


@pytest.fixture
def example_directory(side_file, segmenter, toy_data, sample_image, tmp_path, monkeypatch):
    """The working directory, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIDELIGHT_CACHE", str(tmp_path))
    shutil.copytree(side_file.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "out").symlink_to(side_file.parent)
    (tmp_path / "segmenter").symlink_to(segmenter)
    (tmp_path / "photos").symlink_to(toy_data / "test")
    Image.fromarray(sample_image).save("photo.jpg")
    videos.write_video(tmp_path / "drive.mp4", videos.generate_frames(3))
    return tmp_path


@pytest.mark.parametrize("code", list_distinct_programs())
def test_python_examples_print_or_write_a_result(code, example_directory, capsys):
    initial_paths = set(example_directory.iterdir())
    exec(code, {})
    assert capsys.readouterr().out or set(example_directory.iterdir()) > initial_paths


@pytest.mark.parametrize("pages", [CURRENT_PAGES, RELEASED_PAGES], ids=["current", "0.2.0"])
def test_command_lines_parse(pages):
    script = "\n".join(read_code(page, "sh") for page in pages).replace("\\\n", "")
    command_lines = re.findall(r"^sidelight (.+)", script, re.MULTILINE)
    assert len(command_lines) > 10
    parser = build_parser()
    assert all(parser.parse_args(shlex.split(line, comments=True)).run for line in command_lines)


def test_relative_links_resolve():
    broken_links = [
        (page.name, link)
        for page in CURRENT_PAGES
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
        if not (page.parent / link).exists()
    ]
    assert broken_links == []
