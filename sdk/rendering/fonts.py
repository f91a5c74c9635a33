"""Selecting a font for each character: the bundled FiraGO, else a system font, else the code point as text.

FreeType faces are not thread-safe, so the caller serializes the use of this module and of the fonts that it returns.
"""

import functools
import io
import itertools
import logging
import subprocess
import unicodedata
from contextlib import suppress

import pymupdf_fonts
from PIL.ImageFont import FreeTypeFont, Layout, truetype

logger = logging.getLogger("sidelight")

_NONCHARACTER = "\U0010ffff"  # no font has a glyph for it, so it draws the font's placeholder
_MACOS_FONT_NAME = "Arial Unicode.ttf"  # macOS has no fontconfig; Pillow searches its font directories
_FONTCONFIG_TIMEOUT_SECONDS = 30  # its first call on a machine may build its cache


@functools.cache
def load_bundled_font(font_size: int, bold: bool) -> FreeTypeFont:
    """Return FiraGO, which covers Latin, Greek, Cyrillic, Arabic, Hebrew, Devanagari, Georgian and Thai."""
    return truetype(io.BytesIO(pymupdf_fonts.myfont("figbo" if bold else "figo")), font_size)


def split_by_font(text: str, font_size: int, bold: bool) -> list[tuple[str, FreeTypeFont]]:
    """Split text into runs that one font can draw. A character that no font has becomes text such as `<U+732B>`."""
    if text.isascii():
        return [(text, load_bundled_font(font_size, bold))]
    pieces = (_select_font(character, font_size, bold) for character in unicodedata.normalize("NFC", text))
    runs = itertools.groupby((piece for piece in pieces if piece[0]), key=lambda piece: piece[1])
    return [("".join(characters for characters, _ in run), font) for font, run in runs]


@functools.lru_cache(maxsize=8192)
def _select_font(character: str, font_size: int, bold: bool) -> tuple[str, FreeTypeFont]:
    """Return the text to draw for a character, and its font."""
    bundled_font = load_bundled_font(font_size, bold)
    if _has_glyph(bundled_font, character):
        return character, bundled_font
    if unicodedata.category(character) == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        return "", bundled_font  # it is invisible
    with suppress(OSError):  # the font is missing, or is a bitmap font of another size
        font = _load_system_font(*_find_system_font(character, bold), font_size)
        if _has_glyph(font, character):
            return character, font
    _warn_of_missing_font()
    return f"<U+{ord(character):04X}>", bundled_font


def _has_glyph(font: FreeTypeFont, character: str) -> bool:
    unshaped_font = _disable_shaping(font)
    return bytes(unshaped_font.getmask(character)) != bytes(unshaped_font.getmask(_NONCHARACTER))


@functools.cache
def _disable_shaping(font: FreeTypeFont) -> FreeTypeFont:
    """Shaping adds a dotted circle to a lone combining mark, even if the font lacks the mark."""
    return font.font_variant(layout_engine=Layout.BASIC)


@functools.lru_cache(maxsize=8192)
def _find_system_font(character: str, bold: bool) -> tuple[str, int]:
    """Return the file and the face index of the closest match, which need not have the character."""
    pattern = f"sans-serif:weight={'bold' if bold else 'regular'}:color=false:charset={ord(character):x}"
    command = ["fc-match", "--format=%{index} %{file}", pattern]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_FONTCONFIG_TIMEOUT_SECONDS)
        face_index, path = output.decode().split(" ", 1)
        return path, int(face_index)
    except (OSError, ValueError, subprocess.SubprocessError):
        return _MACOS_FONT_NAME, 0


@functools.cache
def _load_system_font(path: str, face_index: int, font_size: int) -> FreeTypeFont:
    return truetype(path, font_size, face_index)


@functools.cache  # once in a process
def _warn_of_missing_font() -> None:
    logger.warning(
        "No installed font has some characters of a label, so they are drawn as code points. Install fontconfig and "
        "a font for the script; for Chinese, Japanese and Korean: apt install fontconfig fonts-noto-cjk"
    )
