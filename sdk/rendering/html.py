"""Rendering a `Figure` as one HTML file that needs no network and no script."""

from collections.abc import Mapping

from PIL import Image, ImageOps

from sdk.rendering.figure import Figure, FigureRow, compute_bar_range
from sdk.rendering.templating import TEMPLATE_DIRECTORY, render_page


def render_html(figure: Figure, source: str = "", terms: Mapping[str, str] | None = None) -> str:
    """Render a figure as an HTML document, in which hovering over or focusing a row highlights its region.

    Args:
        figure: The figure.
        source: A line that names the image and the model.
        terms: The definition of each term and unit that the figure uses.
    """
    return render_page(
        TEMPLATE_DIRECTORY / "figure.html",
        title=figure.title,
        figure=figure,
        source=source,
        terms=terms or {},
        highlights=[_create_highlight(row) for row in figure.rows],
        bar_range=compute_bar_range(figure.rows),
    )


def _create_highlight(row: FigureRow) -> Image.Image:
    """Return a layer that is transparent in the row's region and black elsewhere."""
    alpha = ImageOps.invert(row.create_mask().convert("L"))
    return Image.merge("LA", (Image.new("L", alpha.size), alpha))
