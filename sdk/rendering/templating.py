"""Self-contained HTML pages from Jinja2 templates, with autoescaping and a content security policy.

Every page extends `templates/document.html`, whose policy forbids all network requests and all scripts except the
page's own.
"""

import base64
import functools
import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from sdk.rendering.figure import format_label
from sdk.rendering.text import select_text_color

if TYPE_CHECKING:
    import jinja2

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_page(template_path: Path, *, title: str, script: str = "", **context: object) -> str:
    """Render a template that extends `document.html`.

    Args:
        template_path: The template file. It can include files from its own directory, and use the filters
            `data_url` (`encode_data_url`), `label` (`format_label`) and `text_color` (`select_text_color`).
        title: Title and main heading of the page.
        script: JavaScript source, the only script that the page may run. It is inserted without escaping, so it must
            never contain user input; pass data through `context` and the `tojson` filter.
        **context: Template variables. They are escaped on output.

    Returns:
        The HTML document.
    """
    template = _create_environment(template_path.parent).get_template(template_path.name)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return template.render(context, title=title, script=script, script_hash=script_hash)


def encode_data_url(image: Image.Image, quality: int = 90) -> str:
    """Encode an image as a `data:` URL: JPEG of the given `quality` if its mode is RGB, and PNG otherwise."""
    image_format = "jpeg" if image.mode == "RGB" else "png"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=quality)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@functools.cache
def _create_environment(template_directory: Path) -> "jinja2.Environment":
    import jinja2  # deferred, so that a process that renders no page does not pay for the import

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template_directory, TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(data_url=encode_data_url, label=format_label, text_color=select_text_color)
    # The browser's JSON.parse rejects NaN, so fail here instead of writing a blank page.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
