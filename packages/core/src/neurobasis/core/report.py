"""Reports as self-contained HTML, Markdown or LaTeX."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from neurobasis.core.outputs import atomic_file
from neurobasis.core.plotting import new_figure
from neurobasis.core.versions import software_versions

if TYPE_CHECKING:
    from jinja2 import Template
    from matplotlib.figure import Figure

__all__ = ["Report", "format_value", "latex_table", "markdown_table"]

# Pixels to the inch: of a picture, and of its place on the page. The excess keeps it sharp.
_DPI, _PAGE_DPI = 144, 110
_MOST_COLUMNS = 60

_MOST_ITEMS = 12


_MARKDOWN = str.maketrans({mark: f"\\{mark}" for mark in "\\`*_[]<>|&#$~"})
# pdfLaTeX stops at these, and names of methods and factors are full of them.
_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≈∞≠∼∈∝∑ℓ"
_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega "
    "le ge approx infty ne sim in propto sum ell"
)
_LATEX = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        "…": r"\dots{}",
        "−": "$-$",
    }
    | {mark: f"$\\{name}$" for mark, name in zip(_SYMBOLS, _COMMANDS.split(), strict=True)}
    | {mark: rf"\textsuperscript{{{digit}}}" for digit, mark in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
    | {mark: rf"\textsubscript{{{digit}}}" for digit, mark in enumerate("₀₁₂₃₄₅₆₇₈₉")}
    | {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}
)


@dataclass(frozen=True)
class Text:
    """Paragraphs, or one that stands out as a warning."""

    paragraphs: list[str]
    is_warning: bool = False


@dataclass(frozen=True)
class Facts:
    """Names, each with its value as text."""

    pairs: list[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    """A table's cells as text. `whole` takes its place in Markdown and LaTeX."""

    names: list[str]
    numeric: list[bool]
    rows: list[tuple[str, ...]]
    caption: str
    whole: Table | None = None


@dataclass(frozen=True)
class Picture:
    """A figure as a PNG file in base 64, with its width on the page in pixels."""

    png: str
    width: int
    caption: str


@dataclass(frozen=True)
class Drawing:
    """A figure that has not been drawn yet, with its height in inches."""

    draw: Callable[..., Any]
    height: float
    caption: str


@dataclass(frozen=True)
class Frame:
    """An HTML page within the page, with its height in pixels."""

    page: str
    height: int
    caption: str


Block = Text | Facts | Table | Picture | Drawing | Frame


@dataclass
class Section:
    """A heading and its content. The first section of a report has no heading."""

    title: str | None
    blocks: list[Block] = field(default_factory=list)


class Report:
    """A document for HTML, Markdown or LaTeX, which ends with the software versions.

    The HTML page holds everything it shows. The other two have the text and tables alone.
    All text is shown as text, never as markup. The methods that add something return the report.

    Parameters
    ----------
    title : str
        The page's heading.
    subtitle : str, optional
        A line under the heading.

    Examples
    --------
    >>> report = Report("Spatial factors").section("Fit").facts({"Factors": 50, "R²": 0.6461})
    >>> "0.6461" in report.html()
    True
    """

    def __init__(self, title: str, subtitle: str | None = None) -> None:
        self.title = title
        self.subtitle = subtitle
        self._sections = [Section(None)]

    def section(self, title: str) -> Self:
        """Start a section, which the contents list links to.

        Parameters
        ----------
        title : str
            The heading.

        Returns
        -------
        Report
            This report.
        """
        self._sections.append(Section(title))
        return self

    def text(self, text: str) -> Self:
        """Add text. A blank line starts a new paragraph.

        Parameters
        ----------
        text : str
            Plain text.

        Returns
        -------
        Report
            This report.
        """
        return self._add(Text(text.split("\n\n")))

    def warning(self, text: str) -> Self:
        """Add text that stands out.

        Parameters
        ----------
        text : str
            Plain text.

        Returns
        -------
        Report
            This report.
        """
        return self._add(Text([text], is_warning=True))

    def facts(self, facts: Mapping[str, object]) -> Self:
        """Add names with their values, such as settings or measures of fit.

        Parameters
        ----------
        facts : mapping
            Each value is shown as :func:`format_value` gives it.

        Returns
        -------
        Report
            This report.
        """
        return self._add(Facts([(name, format_value(value)) for name, value in facts.items()]))

    def table(
        self,
        table: pd.DataFrame,
        caption: str = "",
        *,
        max_rows: int = 200,
        whole_in_text: bool = False,
    ) -> Self:
        """Add a table, with its index unless that only numbers the rows.

        A table longer than `max_rows` or wider than 60 columns is cut, and the caption says so.

        Parameters
        ----------
        table : DataFrame
            The table.
        caption : str, optional
            A line under it.
        max_rows : int, default 200
            The most rows to show.
        whole_in_text : bool, default False
            Whether only the HTML page is cut, while Markdown and LaTeX hold the whole table.

        Returns
        -------
        Report
            This report.
        """
        shown = table.iloc[:max_rows, :_MOST_COLUMNS]
        notes = [caption] if caption else []
        for unit, kept, total in zip(("rows", "columns"), shown.shape, table.shape, strict=True):
            if kept < total:
                notes.append(f"The first {kept} of {total} {unit} are shown.")
        block = _spelled(shown, " ".join(notes))
        if whole_in_text and shown.shape != table.shape:
            block = replace(block, whole=_spelled(table, caption))
        return self._add(block)

    def figure(self, figure: Figure, caption: str = "") -> Self:
        """Add a matplotlib figure as it is now, best one from ``plotting.new_figure``.

        Parameters
        ----------
        figure : Figure
            The figure, which is drawn at once and left unchanged.
        caption : str, optional
            A line under it.

        Returns
        -------
        Report
            This report.
        """
        return self._add(_picture(figure, caption))

    def drawing(self, draw: Callable[..., Any], caption: str = "", *, height: float = 4.0) -> Self:
        """Add a figure that is drawn only if the report is written as HTML.

        Parameters
        ----------
        draw : callable
            ``draw(ax=ax)`` draws on the axes of a new figure, 8 inches wide.
        caption : str, optional
            A line under it. By default, the ``caption`` of what `draw` returns, if that has one.
        height : float, default 4.0
            The figure's height in inches.

        Returns
        -------
        Report
            This report.
        """
        return self._add(Drawing(draw, height, caption))

    def embed(self, page: str, caption: str = "", *, height: int = 480) -> Self:
        """Add an interactive HTML page, such as nilearn's ``view_img(...).get_standalone()``.

        Its scripts run in a sandbox, without access to the report. Nothing that it links to is
        fetched, so it must hold all that it needs.

        Parameters
        ----------
        page : str
            The HTML of a whole page.
        caption : str, optional
            A line under it.
        height : int, default 480
            The frame's height in pixels.

        Returns
        -------
        Report
            This report.
        """
        return self._add(Frame(page, int(height), caption))

    def html(self) -> str:
        """Return the HTML page.

        Returns
        -------
        str
            The whole document.
        """
        for section in self._sections:
            section.blocks = [_drawn(block) for block in section.blocks]
        return _page_template().render(
            title=self.title,
            subtitle=self.subtitle,
            sections=self._sections,
            versions=software_versions(),
        )

    def markdown(self) -> str:
        """Return the text and tables as Markdown.

        Returns
        -------
        str
            The whole document.
        """
        return as_markdown(self.title, self.subtitle, self._sections)

    def latex(self) -> str:
        """Return the text and tables as a LaTeX article.

        Returns
        -------
        str
            The whole document.
        """
        return as_latex(self.title, self.subtitle, self._sections)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report. An earlier file is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or path
            The suffix ``.md`` gives Markdown, ``.tex`` LaTeX, and any other HTML.
        """
        renderers = {".md": self.markdown, ".tex": self.latex}
        render = renderers.get(Path(path).suffix.lower(), self.html)
        with atomic_file(path) as temporary:
            temporary.write_text(render(), encoding="utf-8", errors="replace")

    def _add(self, block: Block) -> Self:
        self._sections[-1].blocks.append(block)
        return self


def _spelled(table: pd.DataFrame, caption: str) -> Table:
    columns = [(name, list(values)) for name, values in table.items()]
    index = table.index
    if index.name is not None or not pd.api.types.is_integer_dtype(index.dtype):
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        columns[:0] = [("" if each.name is None else each.name, list(each)) for each in levels]
    return Table(
        names=[format_value(name) for name, _ in columns],
        numeric=[any(is_number(v) and v == v for v in values) for _, values in columns],
        rows=list(zip(*(map(format_value, values) for _, values in columns), strict=True)),
        caption=caption,
    )


def _drawn(block: Block) -> Block:
    """Turn a drawing into a picture, and leave any other block as it is."""
    if not isinstance(block, Drawing):
        return block
    figure = new_figure(8, block.height)
    plot = block.draw(ax=figure.add_subplot())
    return _picture(figure, block.caption or getattr(plot, "caption", ""))


def _picture(figure: Figure, caption: str) -> Picture:
    """Draw a figure once, where ``savefig`` would go through it a second time for its layout."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    png, own_canvas, own_dpi = io.BytesIO(), figure.canvas, figure.dpi
    canvas: Any = FigureCanvasAgg(figure)
    try:
        figure.set_dpi(_DPI)
        canvas.print_png(png, pil_kwargs={"compress_level": 3})
    finally:
        figure.set_dpi(own_dpi)
        figure.set_canvas(own_canvas)
    encoded = base64.b64encode(png.getvalue()).decode("ascii")
    return Picture(encoded, round(figure.get_figwidth() * _PAGE_DPI), caption)


def is_number(value: object) -> bool:
    """Tell whether a value is shown as a number."""
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def format_value(value: object) -> str:
    """Return plain text for a value, with four significant digits for fractions.

    Parameters
    ----------
    value : object
        A number, text, None, or a collection, of which 12 items are shown.

    Returns
    -------
    str
        The text. A missing value is a dash.
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if value is None or value is pd.NA or value is pd.NaT:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real) and is_number(value):
        return str(value) if isinstance(value, Integral) else _format_float(float(value))
    if isinstance(value, Mapping):
        return _listing([f"{key}: {format_value(item)}" for key, item in value.items()], len(value))
    if isinstance(value, list | tuple | np.ndarray | pd.Index):
        return _listing([_format_item(item) for item in value[:_MOST_ITEMS]], len(value))
    return str(value)


def _format_float(value: float) -> str:
    if np.isnan(value):
        return "–"
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def _format_item(item: object) -> str:
    text = format_value(item)
    return f"({text})" if isinstance(item, list | tuple | np.ndarray) else text


def _listing(items: list[str], total: int) -> str:
    more = [f"… ({total} in all)"] if total > _MOST_ITEMS else []
    return ", ".join(items[:_MOST_ITEMS] + more)


@cache
def _page_template() -> Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("report.html")


def as_markdown(title: str, subtitle: str | None, sections: list[Section]) -> str:
    """Return the text and tables as Markdown."""
    paragraphs = _paragraphs(
        subtitle,
        sections,
        escape=markdown_text,
        table=markdown_table,
        heading="## {}",
        bold="**{}**",
    )
    return "\n\n".join([f"# {markdown_text(title)}", *filter(None, paragraphs)]) + "\n"


def as_latex(title: str, subtitle: str | None, sections: list[Section]) -> str:
    """Return the text and tables as a LaTeX article."""
    long_table = partial(latex_table, environment="longtable")
    paragraphs = _paragraphs(
        subtitle,
        sections,
        escape=latex_text,
        table=lambda names, rows: "{\\scriptsize\n" + long_table(names, rows) + "}",
        heading=r"\section*{{{}}}",
        bold=r"\textbf{{{}}}",
    )
    lines = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\usepackage{longtable}",
        rf"\title{{{latex_text(title)}}}\author{{}}\date{{}}",
        r"\begin{document}",
        r"\maketitle",
        "",
        "\n\n".join(filter(None, paragraphs)),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def _paragraphs(
    subtitle: str | None,
    sections: list[Section],
    *,
    escape: Callable[[object], str],
    table: Callable[[Any, Any], str],
    heading: str,
    bold: str,
) -> Iterator[str]:
    """Write all but figures and embedded pages in a markup language."""
    yield escape(subtitle or "")
    for section in sections:
        if section.title is not None:
            yield heading.format(escape(section.title))
        for block in section.blocks:
            match block:
                case Text(is_warning=True):
                    yield bold.format(escape(block.paragraphs[0]))
                case Text():
                    yield from map(escape, block.paragraphs)
                case Facts():
                    for name, value in block.pairs:
                        yield f"{bold.format(escape(name))}: {escape(value)}"
                case Table():
                    whole = block.whole or block
                    yield table(whole.names, whole.rows).rstrip()
                    yield escape(whole.caption)
    versions = ", ".join(f"{name} {version}" for name, version in software_versions().items())
    yield escape(f"Made with {versions}.")


def markdown_text(text: object) -> str:
    """Escape text for one line of Markdown."""
    return " ".join(str(text).split()).translate(_MARKDOWN)


def latex_text(text: object) -> str:
    """Escape text for one line of LaTeX."""
    return " ".join(str(text).split()).translate(_LATEX)


def markdown_table(names: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Write a table as Markdown.

    Parameters
    ----------
    names : iterable
        The heading of each column.
    rows : iterable of iterables
        The cells, which are shown as ``str`` gives them.

    Returns
    -------
    str
        The table, in which no cell is taken for markup.
    """
    header = [markdown_text(name) for name in names]
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    for row in rows:
        lines.append("| " + " | ".join(map(markdown_text, row)) + " |")
    return "\n".join(lines) + "\n"


def latex_table(
    names: Iterable[object], rows: Iterable[Iterable[object]], *, environment: str = "tabular"
) -> str:
    """Write a table as LaTeX.

    Parameters
    ----------
    names : iterable
        The heading of each column.
    rows : iterable of iterables
        The cells, which are shown as ``str`` gives them.
    environment : str, default "tabular"
        ``"tabular"`` needs no package; ``"longtable"`` can run over pages.

    Returns
    -------
    str
        The table, in which no cell is taken for a command.
    """
    header = [latex_text(name) for name in names]
    lines = [rf"\begin{{{environment}}}{{{'l' * len(header)}}}", r"\hline"]
    lines += [" & ".join(header) + r" \\", r"\hline"]
    for row in rows:
        lines.append(" & ".join(map(latex_text, row)) + r" \\")
    lines += [r"\hline", rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"
