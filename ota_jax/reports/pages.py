"""Tables and images for the terminal and for HTML pages. Both escape user-supplied text."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple, Self

import cv2
import jinja2
import numpy as np
import rich.box
import rich.console
import rich.table
from etils import epath

from ota_jax.data.images import resize_image
from ota_jax.geometry.resizing import fit_within_bounds
from ota_jax.plots.figures import Figure
from ota_jax.runtime.console import escape_control_characters
from ota_jax.runtime.storage import write_bytes

REPORT_FILES = "report.html", "result.json"


class Table(NamedTuple):
    """A table with a title and column headings."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def format_rows(self) -> list[list[str]]:
        """Return the rows with each cell formatted as a string."""
        return [[_format_cell(value) for value in row] for row in self.rows]

    def print(self, max_rows: int = 25) -> None:
        """Print the first `max_rows` rows, and the number of omitted rows."""
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column in self.columns:
            table.add_column(column, overflow="fold")
        for row in self.format_rows()[:max_rows]:
            table.add_row(*row)
        console = rich.console.Console(markup=False, emoji=False, highlight=False)
        console.width = console.width if console.is_terminal else 160
        omitted_count = len(self.rows) - max_rows
        footer = f"and {omitted_count:,} more\n" if omitted_count > 0 else ""
        console.print(f"{self.title}\n", table, footer, sep="")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else escape_control_characters(value)


class Image(NamedTuple):
    """An image embedded in a page as a data URL."""

    data_url: str
    caption: str

    @classmethod
    def from_figure(cls, figure: Figure, caption: str) -> Self:
        """Embed `figure` as a PNG."""
        return cls(f"data:image/png;base64,{base64.b64encode(figure.to_png()).decode()}", caption)

    @classmethod
    def from_pixels(cls, image: np.ndarray, caption: str) -> Self:
        """Embed an RGB `image` as a JPEG, resized to fit half the page width."""
        resized = resize_image(image, fit_within_bounds(image.shape[:2], (520, 520)))
        _, jpeg = cv2.imencode(".jpg", resized[..., ::-1])
        return cls(f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}", caption)


def write_page(
    path: epath.Path, title: str, tables: Sequence[Table], galleries: Mapping[str, Sequence[Image]]
) -> None:
    """Write a self-contained HTML page.

    Args:
        path: The output file.
        title: The page title.
        tables: The tables, which precede the images.
        galleries: The images, by section heading. Empty sections are omitted.
    """
    template = jinja2.Template(
        resources.files("ota_jax.reports").joinpath("page.html").read_text(), autoescape=True
    )
    page = template.render(title=title, tables=tables, galleries=galleries)
    write_bytes(path, page.encode(errors="replace"))
