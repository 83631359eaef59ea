"""Turns a matplotlib plot into SVG that stands inside a page, with its text kept as text."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tvmops.reports.text import showable

_WIDTH, _BOTTOM, _TOP, _RIGHT = 10.0, 0.55, 0.35, 0.3
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "font.monospace": ["DejaVu Sans Mono"],
    "text.color": "#1f2933",
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa5b1",
    "axes.labelcolor": "#1f2933",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e9edf1",
    "legend.frameon": False,
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
}


@dataclass(frozen=True)
class Plot:
    """`name` is what a screen reader says, and differs from those of the page's other plots."""

    name: str
    figure: Figure
    axes: Axes
    tips: dict[str, str] = field(default_factory=dict)

    def tip(self, artist: Artist, text: str) -> None:
        """A browser shows `text` when the pointer rests on `artist`."""
        artist.set_gid(key := f"tip{len(self.tips)}")
        self.tips[key] = text

    def legend(self) -> None:
        self.axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0.2)

    def svg(self) -> Markup:
        self.figure.savefig(stream := io.BytesIO(), format="svg", transparent=True)
        root = ElementTree.fromstring(stream.getvalue())
        for element in list(root.iter()):
            # HTML has no namespaces, and a plot's own style sheet would apply to the whole page.
            element.tag = _local(element.tag)
            element.attrib = {_local(key): value for key, value in element.items()}
            element[:] = [e for e in element if _local(e.tag) not in ("metadata", "style")]
            # Groups are numbered alike in every plot.
            if element.tag == "g" and (key := element.attrib.pop("id", "")) in self.tips:
                element.insert(0, title := ElementTree.Element("title"))
                title.text = showable(self.tips[key])
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": self.name}
        return Markup(ElementTree.tostring(root, encoding="unicode"))


@contextlib.contextmanager
def plotting(name: str, height: float, left: float = 0.8) -> Iterator[Plot]:
    """The axes are `height` inches high, with `left` inches for their labels.

    The user's matplotlibrc does not apply: it might hand names to TeX.
    """
    style = _STYLE | {"svg.hashsalt": name}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        whole = height + _BOTTOM + _TOP
        figure = Figure((_WIDTH, whole))
        box = left / _WIDTH, _BOTTOM / whole, 1 - (left + _RIGHT) / _WIDTH, height / whole
        yield Plot(name, figure, figure.add_axes(box))


def _local(name: str) -> str:
    return name.rpartition("}")[2]
