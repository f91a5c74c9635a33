"""Escaping of labels and file names for display. A terminal would execute the control characters in them."""

import re

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f"  # C0, DEL and C1
    r"\u2028\u2029"  # line and paragraph separators
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # bidirectional controls, which reorder the following text
    r"\ud800-\udfff]"  # the undecodable bytes of a file name, which can be C1 codes
)


def escape_control_characters(text: str) -> str:
    r"""Return one line of text with each control character, including a newline, as an escape such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
