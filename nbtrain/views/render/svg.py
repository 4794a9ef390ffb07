"""Charts as SVG images, for pages whose scripts do not run. Their colours suit light and dark."""

import base64
import colorsys
import math
from html import escape
from typing import Any, NamedTuple

import numpy as np

from nbtrain.tracking.read import groups
from nbtrain.views.render import tables
from nbtrain.views.render.plain import printable

# Okabe and Ito's palette for colour-blind readers, as in labextension/src/palette.ts.
COLOURS = ("#2b83c6", "#e0760a", "#009e73", "#cc79a7", "#56b4e9", "#b59a00", "#8a6fd1", "#8c8c8c")
INK, ALARM = "#808690", "#d5402b"
WIDTH, HEIGHT = 400, 184
_MEMBER_GRAIN = 4  # pixels, so that many members take little room
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 386, 8, 162


class Curve(NamedTuple):
    colour: int
    steps: np.ndarray
    values: np.ndarray
    spread: np.ndarray | None = None
    diverged: bool = False
    is_member: bool = False  # of a group, and faint behind its mean


def colour_of(number: int) -> str:
    """The n-th colour. Past the palette come hues that lie far from their neighbours'."""
    if number < len(COLOURS):
        return COLOURS[number]
    channels = colorsys.hls_to_rgb(number * 0.382 % 1, 0.42 + 0.09 * (number % 3), 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def chart(curves: list[Curve], changes: list[tuple[int, int | None]]) -> str:
    """A chart as a data URI. A change is a step and, among several runs, a colour's number."""
    x = Scale(np.concatenate([curve.steps for curve in curves]), _LEFT, _RIGHT)
    y = Scale(_span(curves), _BOTTOM, _TOP + 4)
    parts = y.grid(_LEFT, _RIGHT)
    for tick in (tick for tick in x.ticks() if tick == round(tick)):
        label = tables.short(tick) if float(f"{tick:.3g}") == tick else f"{tick:,.0f}"
        parts.append(text(x(tick), _BOTTOM + 15, label, 'text-anchor="middle"'))
    for at, number in dict.fromkeys((round(x(step)), number) for step, number in changes):
        stroke = INK if number is None else colour_of(number)
        rule = f'<path d="M{at} {_TOP}V{_BOTTOM}" stroke="{stroke}" stroke-dasharray="3"/>'
        parts += [rule] * (_LEFT <= at <= _RIGHT)

    @np.errstate(all="ignore")
    def heights(values: np.ndarray) -> np.ndarray:
        return np.asarray(y(values.clip(-1e300, 1e300))).clip(-2, _BOTTOM + 2)

    for colour, steps, values, *_ in (one for one in curves if one.is_member):
        finite, stroke = np.isfinite(values), colour_of(colour)
        xs, ys = x(steps[finite]), heights(values[finite])
        coarse = _line(xs // _MEMBER_GRAIN * _MEMBER_GRAIN if len(xs) > 80 else xs, ys, stroke)
        parts += [f'<g opacity=".2">{coarse}</g>', *_exit(xs, ys, values[finite], stroke)]
    for colour, steps, values, spread, *_ in (one for one in curves if not one.is_member):
        finite, stroke = np.isfinite(values), colour_of(colour)
        if spread is not None and (known := finite & np.isfinite(spread)).any():
            every = np.flatnonzero(known)[:: 1 + known.sum() // 150]
            edge = [*heights((values + spread)[every]), *heights((values - spread)[every[::-1]])]
            corners = zip([*x(steps[every]), *x(steps[every[::-1]])], edge, strict=True)
            path = " ".join(f"{a:.0f} {b:.0f}" for a, b in corners)
            parts.append(f'<path d="M{path}z" fill="{stroke}" opacity=".15"/>')
        parts.append(_line(x(steps[finite]), ys := heights(values[finite]), stroke))
        parts += _exit(x(steps[finite]), ys, values[finite], stroke)
        broken = np.unique(x(steps[~finite]).astype(int) // 4 * 4)
        crosses = "".join(f"M{at - 3} {_TOP - 3}l6 6m0-6l-6 6" for at in broken)
        parts += [f'<path d="{crosses}" stroke="{ALARM}" stroke-width="1.5"/>'] * bool(crosses)
    return uri(parts, WIDTH, HEIGHT)


def _exit(xs: np.ndarray, ys: np.ndarray, values: np.ndarray, fill: str) -> list[str]:
    """A triangle where a line first leaves the axis, and how high it goes."""
    for at in xs[np.less(ys, 0)][:1]:
        peak = text(at - 6, 9, f"to {values.max():.3g}", f'text-anchor="end" fill="{fill}"')
        return [f'<path d="M{at:.0f} 1l4 7h-8z" fill="{fill}"/>', peak]
    return []


def _span(curves: list[Curve]) -> np.ndarray:
    """The lowest and the highest value of each curve that has not diverged or run away."""
    finite = (x.values[np.isfinite(x.values)].clip(-1e300, 1e300) for x in curves)
    spans = {i: (own.min(), own.max()) for i, own in enumerate(finite) if len(own)}
    spans = {i: span for i, span in spans.items() if not curves[i].diverged} or spans
    beyond = groups.runaways(spans)
    return np.ravel([span for i, span in spans.items() if i not in beyond])


def _line(xs: np.ndarray, ys: np.ndarray, stroke: str) -> str:
    """A path through the highest and the lowest point in each column of pixels."""
    if not len(xs):
        return ""
    xs, ys = xs.round().astype(int), ys.round().astype(int)
    starts = np.flatnonzero(np.diff(xs, prepend=-1))
    extremes = np.stack([pick.reduceat(ys, starts) for pick in (np.minimum, np.maximum)], 1)
    points = np.stack([xs[starts].repeat(2), extremes.ravel()], 1)
    moves = np.diff(points, axis=0)
    path = " ".join(f"{dx} {dy}" for dx, dy in moves[moves.any(axis=1)].tolist()) or "0 0"
    width = 5 if len(xs) == 1 else 1 if len(xs) > 200 else 1.6
    return (
        f'<path d="M{points[0, 0]} {points[0, 1]}l{path}" fill="none" stroke="{stroke}" '
        f'stroke-width="{width}" stroke-linejoin="round" stroke-linecap="round"/>'
    )


class Scale:
    def __init__(self, values: np.ndarray, start: int, end: int) -> None:
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        flat = high - low <= abs(high) * 1e-12 + 1e-300
        margin = (max(abs(low) / 2, 1e-300) if low else 1) if flat else 0
        self._low, self._span = low - margin, high - low + 2 * margin
        self._start, self._length = start, end - start

    def __call__(self, values: Any) -> Any:
        return self._start + (values - self._low) / self._span * self._length

    def ticks(self) -> list[float]:
        power = 10.0 ** math.floor(math.log10(self._span / 5))
        gap = next(
            power * factor for factor in (1, 2, 5, 10) if self._span / (power * factor) <= 5.5
        )
        first, last = math.ceil(self._low / gap), math.floor((self._low + self._span) / gap)
        return [i * gap for i in range(first, last + 1)]

    def grid(self, left: int, right: int) -> list[str]:
        """A line at each tick of an upright axis, and its value, smaller if that is long."""
        parts = []
        for tick in self.ticks():
            label, at = f"{tick:.13g}", self(tick)
            size = f'font-size="{min(10, 1.6 * (left - 5) / len(label)):.1f}"'
            parts.append(f'<path d="M{left} {at:.0f}H{right}" stroke="{INK}" opacity=".2"/>')
            parts.append(text(left - 5, at + 3, label, f'text-anchor="end" {size}'))
        return parts


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(printable(content))}</text>'


def uri(parts: list[str], width: int, height: int) -> str:
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="10" fill="{INK}">'
        f"{''.join(parts)}</svg>"
    )
    return "data:image/svg+xml;base64," + base64.b64encode(image.encode()).decode()
