"""Plots, drawn by leather as SVG, with the scale and shapes that it lacks. The page needs no script to show them."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import leather
from markupsafe import Markup

from rdma_launch.report import words

Format = Callable[[float], str]
Place = Callable[[float], float]
# Rows that start with x and y, and the shape that draws them.
Layer = tuple[Sequence[Any], Any]

COLOURS = ("#2f6fde", "#e8801a", "#1a9e77", "#a55bd6", "#d6457f", "#17a5c4", "#9a7b2f", "#74b816", "#5b4fc9", "#e0b400")
GREY, RED = "#9aa3b0", "#d12f2f"
_WIDTH, _HEIGHT = 500, 270
_MOST_POINTS = 300
_MOST_DOTS = 40
_MOST_TOOLTIPS = 60
_DASHES = "5 4"

# Fonts and greys come from the page's style sheet. These only leave room for them.
leather.theme.background_color = "none"
leather.theme.margin = 0.0
leather.theme.legend_font_char_height = 4
leather.theme.tick_font_char_width = 9
leather.theme.axis_title_gap = 6


class Scale(leather.Scale):
    """Maps values linearly. Unlike leather's own it ends where the data does, and writes short coordinates."""

    def __init__(self, start: float, end: float, labels: dict[float, str]) -> None:
        self.start, self.end, self._labels = start, end, labels

    def contains(self, value: float) -> bool:
        """Say whether the value lies between the ends, which may be in either order."""
        return min(self.start, self.end) <= value <= max(self.start, self.end)

    def project(self, value: float, low: float, high: float) -> float:
        """Return the value's coordinate between `low` and `high`."""
        return round(low + (high - low) * (value - self.start) / (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """List the values that have a label."""
        return list(self._labels)

    def format_tick(self, value: float, index: int, count: int) -> str:
        """Return a tick's label."""
        return self._labels[value]


class _NoLegend:
    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []


class _Line(_NoLegend, leather.Line):
    """Draws a line. The page draws its own legends."""


class _Dots(_NoLegend, leather.Dots):
    """Draws dots, without a legend."""


class _Shape(_NoLegend, leather.Shape):
    def validate_series(self, series: Any) -> None:
        pass

    def to_svg(self, width: float, height: float, x: Scale, y: Scale, series: Any, palette: Any) -> Element:
        rows = [datum.row for datum in series.data()]
        group = Element("g", {"class": type(self).__name__.strip("_").lower()})
        group.extend(self._draw(rows, lambda it: x.project(it, 0, width), lambda it: y.project(it, height, 0)))
        return group

    def _draw(self, rows: Sequence[Any], x: Place, y: Place) -> Iterator[Element]:
        raise NotImplementedError


class _Band(_Shape):
    """Fills the area between the low and the high of each x."""

    def __init__(self, colour: str, opacity: float) -> None:
        self._colour, self._opacity = colour, opacity

    def _draw(self, rows: Sequence[tuple[float, float, float]], x: Place, y: Place) -> Iterator[Element]:
        outline = [*((at, low) for at, low, _ in rows), *((at, high) for at, _, high in reversed(rows))]
        points = " ".join(f"{x(at)},{y(value)}" for at, value in outline)
        yield Element("polygon", points=points, fill=self._colour, opacity=str(self._opacity))


class Cell(NamedTuple):
    """Describes a rectangle by two corners."""

    x: float
    y: float
    to_x: float
    to_y: float
    colour: str
    tooltip: str = ""


class Cells(_Shape):
    """Draws rectangles, each with its tooltip."""

    def _draw(self, rows: Sequence[Cell], x: Place, y: Place) -> Iterator[Element]:
        for cell in rows:
            (left, right), (top, bottom) = sorted([x(cell.x), x(cell.to_x)]), sorted([y(cell.y), y(cell.to_y)])
            size = {"width": f"{right - left:.1f}", "height": f"{bottom - top:.1f}"}
            rectangle = Element("rect", size, x=str(left), y=str(top), fill=cell.colour)
            if cell.tooltip:
                SubElement(rectangle, "title").text = cell.tooltip
            yield rectangle


class Tooltips(Cells):
    """Draws cells that show only under the pointer."""


class Key(NamedTuple):
    """Describes an entry of a legend."""

    name: str
    colour: str
    dashed: bool = False


@dataclass(frozen=True)
class Plot:
    """Holds a finished plot, with what the page shows around it."""

    title: str
    svg: Markup
    legend: Sequence[Key] = ()
    note: str = ""


class Point(NamedTuple):
    """Holds the mean and the extremes of neighbouring values."""

    x: float
    y: float | None
    low: float | None
    high: float | None


@dataclass
class Curve:
    """Holds a series, and the few points that are drawn for it."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float | None]
    colour: str = COLOURS[0]
    dashed: bool = False
    # One of many is smoother, and has no band. A faint one also has no legend and no tooltips.
    one_of_many: bool = False
    points: list[Point] = field(init=False)

    def __post_init__(self) -> None:
        self.points = thinned(self.xs, self.ys, _MOST_POINTS // 3 if self.one_of_many else _MOST_POINTS)

    @property
    def faint(self) -> bool:
        return self.one_of_many and self.colour == GREY

    @property
    def banded(self) -> bool:
        return len(self.xs) > len(self.points) and not self.one_of_many


def thinned(xs: Sequence[float], ys: Sequence[float | None], most: int) -> list[Point]:
    """Make one point of each run of neighbours: their mean, with their extremes, so that no spike is lost."""
    size = math.ceil(len(xs) / most) or 1
    points = []
    for start in range(0, len(xs), size):
        known = [y for y in ys[start : start + size] if y is not None]
        middle = xs[(start + min(start + size, len(xs)) - 1) // 2]
        figures = (sum(known) / len(known), min(known), max(known)) if known else (None, None, None)
        points.append(Point(middle, *figures))
    return points


def line_plot(
    title: str,
    curves: Sequence[Curve],
    *,
    x_name: str = "step",
    x_from: float | None = None,
    x_scale: Scale | None = None,
    x_text: Format = lambda x: f"step {x:,.0f}",
    text: Format = words.number,
    from_zero: bool = False,
    target: tuple[float, str] | None = None,
    marks: Mapping[Key, Sequence[float]] | None = None,
) -> Plot | None:
    """Plot the curves, with `marks` as upright rules. Return None when there is nothing to draw."""
    legend = [Key(it.name, it.colour, it.dashed) for it in curves if not it.faint and len(curves) > 1]
    curves = [curve for curve in curves if any(point.y is not None for point in curve.points)]
    if not curves:
        return None
    ends = [x for curve in curves for x in (curve.xs[0], curve.xs[-1])]
    values = [y for curve in curves for point in curve.points for y in _drawn(curve, point) if y is not None]
    x_scale = x_scale or _whole_scale(min(ends) if x_from is None else x_from, max(ends))
    y_scale = _round_scale([*values, *([0] if from_zero else ()), *(target[:1] if target else ())])
    layers: list[Layer] = []
    for key, places in (marks or {}).items():
        # At most one for each few pixels.
        for x in {round(x_scale.project(x, 0, _WIDTH / 3)): x for x in places if x_scale.contains(x)}.values():
            layers.append(([(x, y_scale.start), (x, y_scale.end)], _Line(key.colour, 1, _DASHES if key.dashed else "")))
        if places:
            legend.append(key)
    if target:
        layers.append(([(x_scale.start, target[0]), (x_scale.end, target[0])], _Line(RED, 1.2, _DASHES)))
        legend.append(Key(target[1], RED, dashed=True))
    for curve in reversed(curves):
        layers += _layers_of(curve)
    if tooltips := _tooltips([it for it in curves if not it.faint], x_scale, y_scale, x_text, text):
        layers.append((tooltips, Tooltips()))
    means = any(len(curve.xs) > len(curve.points) for curve in curves)
    bands = ", and bands their extremes" if any(it.banded for it in curves) else ""
    note = f"Lines are means of neighbouring steps{bands}." if means else ""
    return Plot(title, draw(title, layers, x_scale, y_scale, x_name), legend, note)


def stacked_plot(title: str, curves: Sequence[Curve], text: Format, least_top: float) -> Plot:
    """Plot a column for each step, or for each run of neighbours. The curves must have the same steps."""
    xs = curves[0].xs
    stacks = list(zip(*(thinned(xs, curve.ys, _MOST_TOOLTIPS) for curve in curves), strict=True))
    half = max(1, (xs[-1] - xs[0] + 1) / len(stacks)) * 0.42
    cells, tooltips = [], []
    top = _round_scale([0, least_top, *(sum(point.y or 0 for point in stack) for stack in stacks)])
    for stack in stacks:
        x, heights = stack[0].x, [point.y or 0 for point in stack]
        levels = itertools.pairwise(itertools.accumulate(heights, initial=0.0))
        cells += [
            Cell(x - half, low, x + half, high, it.colour) for it, (low, high) in zip(curves, levels, strict=True)
        ]
        rows = [f"{curve.name}: {text(height)}" for curve, height in zip(curves, heights, strict=True)]
        tooltips.append(Cell(x - half, top.start, x + half, top.end, GREY, "\n".join([f"step {x:,}", *rows[::-1]])))
    x_scale = _whole_scale(xs[0], xs[-1], margin=half * 1.2)
    return Plot(title, draw(title, [(cells, Cells()), (tooltips, Tooltips())], x_scale, top, "step"))


def draw(title: str, layers: list[Layer], x_scale: Scale, y_scale: Scale, x_name: str, height: int = _HEIGHT) -> Markup:
    """Draw the layers on one pair of axes, the last on top."""
    chart = leather.Chart()
    chart.set_x_scale(x_scale)
    chart.set_y_scale(y_scale)
    chart.add_x_axis(name=x_name)
    for rows, shape in layers:
        chart.add_series(leather.Series(rows), shape)
    # The margins take the labels that overhang the axes' ends.
    svg = Element("svg", {"viewBox": f"-8 -6 {_WIDTH + 36} {height + 14}", "role": "img"})
    svg.set("aria-label", title)
    svg.append(chart.to_svg_group(_WIDTH, height))
    # ElementTree escapes every text and attribute.
    return Markup(tostring(svg, encoding="unicode", short_empty_elements=False))


def _whole_scale(first: float, last: float, margin: float = 0) -> Scale:
    """Return a scale with ticks on whole numbers only."""
    margin = margin or (1 if first == last else 0)
    stride = max(1, round(_stride(max(1, last - first))))
    ticks = range(math.ceil(first / stride) * stride, math.floor(last) + 1, stride)
    return Scale(first - margin, last + margin, {tick: f"{tick:,}" for tick in ticks})


def _round_scale(values: Sequence[float]) -> Scale:
    low, high = min(values), max(values)
    if high - low <= max(1e-6 * abs(high), 1e-100):
        low, high = min(low, 0), max(high, 0) + (1 if abs(high) < 1e-100 else 0)
    stride = _stride(high - low)
    first, last = math.floor(low / stride), math.ceil(high / stride)
    # A slight dip below a tick does not get a whole interval.
    if low / stride - first > 0.6:
        first += 1
    ticks = [index * stride for index in range(first, last + 1)]
    return Scale(min(low, ticks[0]), max(high, ticks[-1]), {tick: words.number(tick, 8) for tick in ticks})


def _stride(span: float) -> float:
    """Return 1, 2 or 5 times a power of ten, for at most six intervals."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if span / (factor * power) <= 6)


def _drawn(curve: Curve, point: Point) -> tuple[float | None, ...]:
    return (point.y, point.low, point.high) if curve.banded else (point.y,)


def _layers_of(curve: Curve) -> list[Layer]:
    """Return a curve's band, line and dots. A missing figure leaves a gap."""
    layers: list[Layer] = []
    stretches = [list(it) for known, it in itertools.groupby(curve.points, lambda it: it.y is not None) if known]
    if curve.banded:
        layers += [([(p.x, p.low, p.high) for p in it], _Band(curve.colour, 0.25)) for it in stretches]
    layers.append((curve.points, _Line(curve.colour, 1 if curve.faint else 2, _DASHES if curve.dashed else "")))
    few = len(curve.points) <= _MOST_DOTS and not curve.faint
    if dots := [point for stretch in stretches if few or len(stretch) == 1 for point in stretch]:
        layers.append((dots, _Dots(curve.colour, 2.8)))
    return layers


def _tooltips(curves: Sequence[Curve], x_scale: Scale, y_scale: Scale, x_text: Format, text: Format) -> list[Cell]:
    places = sorted({point.x for curve in curves for point in curve.points})
    places = places[:: math.ceil(len(places) / _MOST_TOOLTIPS) or 1]
    edges = [x_scale.start, *((a + b) / 2 for a, b in itertools.pairwise(places)), x_scale.end]
    cells = []
    for x, (left, right) in zip(places, itertools.pairwise(edges), strict=False):
        rows = [x_text(x)]
        for curve in curves:
            point = curve.points[min(bisect.bisect_left(curve.points, (x,)), len(curve.points) - 1)]
            if left <= point.x <= right and point.y is not None:
                rows.append(f"{curve.name}: {text(point.y)}")
        cells.append(Cell(left, y_scale.start, right, y_scale.end, GREY, "\n".join(rows)))
    return cells
