"""Putting figures, tables and settings on one page."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from fewstep.version import __version__


@dataclass(frozen=True)
class Card:
    """One example, as a text or as a picture's data URL."""

    caption: str
    name: str
    text: str = ""
    picture: str = ""


@dataclass(frozen=True)
class Section:
    heading: str
    caption: str
    figure: Figure | None = None
    table: Sequence[Sequence[str]] = ()  # the header first. A row of one cell is a subheading
    cards: Sequence[Card] = ()

    @property
    def source(self) -> str:
        picture = io.BytesIO()
        if self.figure is not None:
            # Text stays text, so the browser draws it with its own fonts. Matplotlib's lack most scripts.
            with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
                self.figure.savefig(picture, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def render(title: str, headline: str, summary: str, sections: Sequence[Section], settings: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fewstep.report", "."), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        title=title,
        headline=headline,
        summary=summary,
        sections=sections,
        settings={name: text for name, value in settings.items() if (text := as_text(value))},
        version=__version__,
    )


def as_text(setting: object) -> str:
    return " ".join(setting) if isinstance(setting, tuple) else str(setting)
