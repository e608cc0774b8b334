"""The geometry of small line charts, in pixels. The templates draw it as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

Point = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 26, 42  # margins, in pixels
_PIXELS_PER_TICK = 60


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: str  # CSS classes: a colour, and `smooth` for no dots, or `guide` for a dashed line with none
    intervals: Sequence[tuple[float, float, float]] = ()  # error bars, each as (x, low y, high y)


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: dict[float, str]  # labels, by pixel
    to_pixel: Callable[[float], float]  # gives a value's pixel
    start: float  # the pixel of the lowest value
    end: float


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    x: Axis
    y: Axis
    series: list[Series]  # in pixels


def line_chart(
    series: Iterable[Series],
    x_title: str,
    y_title: str,
    size: tuple[int, int] = (440, 290),
    style: str = "f",
    least_span: float = 0.02,
    x_ticks: Sequence[int] = (),
) -> Chart:
    """Returns a chart of the series' finite points. `style` is the ticks' format: `f` or `%`.

    The y axis spans at least `least_span` times the values' midpoint, so that noise does not look like a trend. Give
    `x_ticks` if the x values number some bands, so that each has a tick.
    """
    finite = list(map(_finite_only, series))
    x_values = [x for each in finite for x, _ in each.points] or [0]
    x_axis = _axis(x_title, x_values, _LEFT, size[0] - _RIGHT, style)
    if x_ticks:
        x_axis = _axis_of_periods(x_title, {tick: str(tick) for tick in x_ticks}, size[0] - _RIGHT, step=1)
    return _chart_in_pixels(finite, x_axis, y_title, size, style, least_span)


def trend_chart(series: Iterable[Series], periods: Mapping[int, str], y_title: str, style: str) -> Chart:
    """Returns a chart over months, whose x values are consecutive whole numbers. `periods` names each of them."""
    size = 330, 220
    end = size[0] - _RIGHT
    x_axis = _axis_of_periods(
        "Month", periods, end, math.ceil(len(periods) * _PIXELS_PER_TICK / (end - _LEFT))
    )
    return _chart_in_pixels(list(map(_finite_only, series)), x_axis, y_title, size, style, least_span=0.1)


def calibration_chart(curves: Iterable[Series]) -> Chart:
    """Returns a chart of observed against predicted rates, with the diagonal as a guide."""
    curves = list(curves)
    most = max((max(point) for curve in curves for point in curve.points), default=1)
    perfect = Series("Perfect", [(0, 0), (most, most)], "guide")
    return line_chart([perfect, *curves], "Predicted", "Observed", style="%")


def _axis_of_periods(title: str, periods: Mapping[int, str], end: int, step: int) -> Axis:
    """Returns an axis with a slot for each of some consecutive whole numbers, and a tick at every `step` of them."""
    first = min(periods)

    def to_pixel(value: float) -> float:
        return round(_LEFT + (end - _LEFT) * (value - first + 0.5) / len(periods), 1)

    ticks = {to_pixel(n): name for n, name in periods.items() if (n - first) % step == 0}
    return Axis(title, ticks, to_pixel, _LEFT, end)


def _finite_only(series: Series) -> Series:
    points = [point for point in series.points if math.isfinite(sum(point))]
    return replace(series, points=points, intervals=[i for i in series.intervals if math.isfinite(sum(i))])


def _chart_in_pixels(
    series: list[Series], x: Axis, y_title: str, size: tuple[int, int], style: str, least_span: float
) -> Chart:
    width, height = size
    heights = [y for each in series for _, *ys in (*each.points, *each.intervals) for y in ys] or [0]
    middle = (min(heights) + max(heights)) / 2
    heights += [middle * (1 - least_span / 2), middle * (1 + least_span / 2)]
    y = _axis(y_title, heights, height - _BOTTOM, _TOP, style)
    placed = [
        replace(
            each,
            points=[(x.to_pixel(a), y.to_pixel(b)) for a, b in each.points],
            intervals=[(x.to_pixel(a), y.to_pixel(low), y.to_pixel(high)) for a, low, high in each.intervals],
        )
        for each in series
    ]
    return Chart(width, height, x, y, [each for each in placed if each.points])


def _axis(title: str, values: list[float], start: float, end: float, style: str) -> Axis:
    """Returns an axis between these two pixels, which runs from a round number below the values to one above."""
    low, high = min(values), max(values)
    if math.isclose(low, high, abs_tol=1e-12):
        margin = abs(low) / 100 or 1
        low, high = low - margin * bool(low), high + margin
    least_step = (high - low) * _PIXELS_PER_TICK / max(abs(end - start), 4 * _PIXELS_PER_TICK)
    power = math.floor(math.log10(least_step))
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0**power) >= least_step * 0.8)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    decimals = max(0, -math.floor(math.log10(step) + 1e-9) - 2 * (style == "%"))

    def to_pixel(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    ticks = {to_pixel(n * step): f"{n * step:,.{decimals}{style}}" for n in range(first, last + 1)}
    return Axis(title, ticks, to_pixel, start, end)
