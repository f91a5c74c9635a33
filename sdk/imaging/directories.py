"""Listing the images of a directory."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sdk.errors import DatasetError, ImageError
from sdk.imaging.decoding import read_image
from sdk.imaging.geometry import MAX_BIT_DEPTH

log = logging.getLogger("sidelight")

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jp2"),
}
_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}  # created by tools
_MAX_LISTED_SUFFIX_COUNT = 8
_VALIDATION_EDGE_LENGTH = 8  # a JPEG is validated at the decoder's lowest resolution


class _Entry(NamedTuple):
    name: str
    is_directory: bool


def _list_entries(directory: Path) -> list[_Entry]:
    """List visible files and directories by name. Pipes and devices are skipped, because reading one may block."""
    if not directory.is_dir():
        raise DatasetError(f"{directory} is not a directory. Check the path.")
    entries = []
    with os.scandir(directory) as scanner:
        for entry in scanner:
            if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
                continue
            if _is_broken_link(entry) or entry.is_file():  # reading a broken link reports it
                entries.append(_Entry(entry.name, is_directory=False))
            elif entry.is_dir():
                entries.append(_Entry(entry.name, is_directory=True))
    return sorted(entries)


def _is_broken_link(entry: os.DirEntry) -> bool:
    # Unlike Path.exists, os.path.exists is also false for a loop and for a target that may not be accessed.
    return entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible subdirectories of `directory`, sorted by name."""
    return [directory / entry.name for entry in _list_entries(directory) if entry.is_directory]


def list_direct_files(directory: Path) -> list[Path]:
    """Return the visible files that are directly in `directory`, sorted by name."""
    return [directory / entry.name for entry in _list_entries(directory) if not entry.is_directory]


def has_image_suffix(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a supported image format."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def list_images(directory: Path, skipped_counts: Counter[str] | None = None) -> Iterator[Path]:
    """Lazily list the image files at any depth, sorted by name.

    Hidden entries are skipped, and no directory is visited twice. A subdirectory that cannot be listed is yielded
    itself, so that reading it reports the cause.

    Args:
        directory: The root of the search.
        skipped_counts: If given, each visible file that is not an image is counted in it, by lowercase suffix.

    Raises:
        DatasetError: During iteration, if `directory` is not a directory.
    """
    root = directory.resolve()
    visited = {root, *root.parents}
    # An explicit stack, because a directory tree can be deeper than Python's recursion limit.
    stack = [(directory, root, iter(_list_entries(directory)))]
    while stack:
        parent, real_parent, entries = stack[-1]
        entry = next(entries, None)
        if entry is None:
            stack.pop()
            continue
        path = parent / entry.name
        if not entry.is_directory:
            if has_image_suffix(path):
                yield path
            elif skipped_counts is not None:
                skipped_counts[path.suffix.lower()] += 1
        elif not os.access(path, os.R_OK | os.X_OK):
            yield path
        else:
            is_link = path.is_symlink()
            real_path = path.resolve() if is_link else real_parent / entry.name
            # A directory is listed under its real name, since a link such as "latest" may be retargeted.
            is_alias = is_link and _is_visible_under(real_path, root)
            if real_path not in visited and not is_alias:
                visited.add(real_path)
                stack.append((path, real_path, iter(_list_entries(path))))


def describe_skipped_files(skipped_counts: Counter[str]) -> str:
    """Return a sentence that states the counts that `list_images` collected, or "" if there are none."""
    if not skipped_counts:
        return ""
    parts = [
        f"{count:,} {suffix or 'with no suffix'}"
        for suffix, count in skipped_counts.most_common(_MAX_LISTED_SUFFIX_COUNT)
    ]
    if len(skipped_counts) > len(parts):
        parts.append("...")
    return f"Skipped {skipped_counts.total():,} file(s) with no supported image format: {', '.join(parts)}."


def _is_visible_under(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and not any(part.startswith(".") for part in path.relative_to(root).parts)


def filter_readable_images(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that can be decoded, and log a warning for each other path."""
    readable_paths = []
    for path in paths:
        try:
            # An ambiguous bit depth is not a fault of the file. The caller resolves it, or reports it.
            read_image(path, "rgb", _VALIDATION_EDGE_LENGTH, MAX_BIT_DEPTH)
        except ImageError as error:
            log.warning("Left out: %s", error)
        else:
            readable_paths.append(path)
    return readable_paths


def get_relative_name(root: Path, path: Path) -> str:
    """Return an image's name in records: its POSIX path relative to `root`, which is the same on any machine."""
    return path.name if path == root else path.relative_to(root).as_posix()


def resolve_relative_name(root: Path, name: str) -> Path:
    """Invert `get_relative_name`. `root` is a directory or a single image."""
    return root / name if root.is_dir() else root.parent / name
