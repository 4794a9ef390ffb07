"""Tensors as SVG images with their scales, for paper and for pages whose scripts do not run."""

import numpy as np

from nbtrain.tracking.format import images
from nbtrain.tracking.format.annotations import Labels
from nbtrain.views.model import pictures
from nbtrain.views.model.snapshot import LayersView, Picture
from nbtrain.views.render.plain import number
from nbtrain.views.render.svg import ALARM, COLOURS, INK, Scale, text, uri

_WIDTH, _LEFT, _RIGHT = 360, 64, 290
_TOP, _BOTTOM = 10, 130
_CELLS = 128 * 128
_LABELLED_CELLS = 12
_NARROW = 0.25  # of the largest magnitude
_RGB = np.array([list(bytes.fromhex(colour[1:])) for colour in (*COLOURS[:2], ALARM)], np.uint8)


def picture(shown: Picture, labels: Labels) -> tuple[str, str]:
    """An array or a histogram as a data URI, and a note on what that leaves out."""
    if shown.form == "histogram":
        left, right, counts = shown.values.T
        ticks = [(x, f"{x:.6g}") for x in Scale(np.array([left[0], right[-1]]), 0, 1).ticks()]
        widths = np.where(right > left, right - left, 1)
        return _bars(left, right, counts / counts.sum() / widths, ticks, gap=0), "density"
    if shown.window is None:
        shown = pictures.part_of(shown, None, _CELLS)
    assert shown.window is not None
    axes = [axis for axis, (start, stop) in enumerate(shown.window) if stop - start > 1]
    axes = axes or [len(shown.shape) - 1]
    values = shown.values.reshape([shown.values.shape[axis] for axis in axes]).astype(float)
    marks = [_ticks(shown, axis, labels) for axis in axes]
    index = ", ".join(":" if axis in axes else "0" for axis in range(len(shown.shape)))
    is_whole = all(pair == (0, size) for pair, size in zip(shown.window, shown.shape, strict=True))
    notes = [] if is_whole else [f"the slice [{index}]"]
    notes += ["each cell is its block's value of the largest magnitude"] * (max(shown.blocks) > 1)
    titles = [labels[axis][0] for axis in axes] if len(labels) == len(shown.shape) else []
    notes += [" by ".join(titles)] * any(titles)
    if len(axes) == 2:
        return _heat(values, marks[0], marks[1]), "; ".join(notes)
    edges = np.arange(len(values), dtype=float)
    return _bars(edges, edges + 1, values, marks[0]), "; ".join(notes)


def layers(view: LayersView) -> str:
    """A heat map of the first kind of norm, on a log scale."""
    values = view.values[:, 0].T.astype(float)
    shown = values[np.isfinite(values) & (values > 0)]
    high = shown.max(initial=1e-30)
    low = max(shown.min(initial=high), high * 1e-6)
    with np.errstate(all="ignore"):
        shades = (np.log(values.clip(low) / low) / (np.log(high / low) or 1)).clip(1e-3) ** 2
    rows = [(i + 0.5, _cut(name)) for i, name in enumerate(view.names)][:: -(-len(values) // 20)]
    columns = [(i + 0.5, f"{step:,}") for i, step in enumerate(view.steps.tolist())]
    return _heat(shades, rows, columns[:: -(-len(columns) // 4)], (low, high))


def _cut(name: str) -> str:
    return name if len(name) <= 11 else f"{name[:4]}…{name[-6:]}"


def _ticks(shown: Picture, axis: int, labels: Labels) -> list[tuple[float, str]]:
    """Places in cells, and the true indices or names there."""
    size, block = shown.shape[axis], shown.blocks[axis]
    names = labels[axis][1] if len(labels) == len(shown.shape) else []
    every = 1 if size <= _LABELLED_CELLS else size // 4
    return [
        ((i + 0.5) / block, _cut(names[i]) if len(names) == size else str(i))
        for i in range(0, size, every)
    ]


def _bars(
    left: np.ndarray,
    right: np.ndarray,
    values: np.ndarray,
    ticks: list[tuple[float, str]],
    gap: float = 0.1,
) -> str:
    """Bars from zero. Where those would all look alike, each is only its end."""
    finite, ends = np.isfinite(values), _narrow_range(values) if gap else None
    x = Scale(np.array([left[0], right[-1]]), _LEFT, _WIDTH - 24)
    y = Scale(np.append(values[finite], ends or 0).clip(-1e300, 1e300), _BOTTOM, _TOP)
    parts = y.grid(_LEFT, _WIDTH - 24)
    for colour, chosen in (COLOURS[0], finite), (ALARM, ~finite):
        tops = np.where(finite, y(np.nan_to_num(values).clip(-1e300, 1e300)), _TOP)[chosen]
        bases = np.full_like(tops, _BOTTOM if ends else y(0))
        bases = tops + 2 if ends and colour != ALARM else bases
        path = "".join(
            f"M{a:.1f} {base:.1f}V{top:.1f}h{max(0.5, (b - a) * (1 - gap)):.1f}V{base:.1f}"
            for a, b, top, base in zip(x(left[chosen]), x(right[chosen]), tops, bases, strict=True)
        )
        parts.append(f'<path d="{path}" fill="{colour}"/>')
    parts += _below([(x(at), label) for at, label in ticks], _BOTTOM)
    return uri(parts, _WIDTH, _BOTTOM + 44)


def _heat(
    values: np.ndarray,
    rows: list[tuple[float, str]],
    columns: list[tuple[float, str]],
    ends: tuple[float, float] | None = None,
) -> str:
    """A heat map. With `ends`, the values are only shades, and the ends label the colour bar."""
    finite = np.isfinite(values)
    low, high = (float(pick(values, where=finite, initial=0)) for pick in (np.min, np.max))
    low, high = (not ends and _narrow_range(values)) or (low, high)
    shades, largest = _shades(values, low, high), max(high, -low) or 1
    digits = 3 + int(np.log10(max(1, largest / ((high - low) or largest))))
    width = (_RIGHT - _LEFT) / values.shape[1]
    height = float(np.clip(width, 60 / len(values), min(22, 226 / len(values))))
    bottom = _TOP + height * len(values)
    bar = 4 * np.linspace(high / 4, low / 4, 64)  # as their distance may overflow
    parts = [
        _image(shades, _LEFT, _RIGHT - _LEFT, bottom),
        _image(_shades(bar[:, None], low, high), _RIGHT + 10, 9, bottom),
        _bar_label(_TOP + 7, number(ends[1] if ends else high, digits)),
        _bar_label(bottom, number(ends[0] if ends else low, digits)),
        *(text(_LEFT - 4, _TOP + at * height + 3, name, 'text-anchor="end"') for at, name in rows),
        *_below([(_LEFT + at * width, name) for at, name in columns], bottom),
    ]
    cells = [number(value, digits - 1).replace(",", "") for value in values.flat[:200]]
    if not ends and max(values.shape) <= _LABELLED_CELLS and 4.8 * max(map(len, cells)) <= width:
        parts.append('<g text-anchor="middle" font-size="8">')
        for (r, c), cell in zip(np.ndindex(values.shape), cells, strict=True):
            strong = not abs(shades[r, c]) < 0.45
            at = _LEFT + (c + 0.5) * width, _TOP + (r + 0.5) * height + 3
            parts.append(text(*at, cell, 'fill="#000"' if strong else ""))
        parts.append("</g>")
    return uri(parts, _WIDTH, round(bottom) + 44)


def _narrow_range(values: np.ndarray) -> tuple[float, float] | None:
    """The lowest and the highest value, if a scale from zero would not tell them apart.
    labextension/src/tensors/surface.ts has the same rule."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return (low, high) if 0 < high - low < _NARROW * max(high, -low) else None


@np.errstate(all="ignore")
def _bar_label(y: float, label: str) -> str:
    """A long one is squeezed, since the picture's edge would cut its exponent."""
    squeezed = f'textLength="{_WIDTH - _RIGHT - 23}" lengthAdjust="spacingAndGlyphs"'
    return text(_RIGHT + 23, y, label, squeezed if len(label) > 7 else "")


def _shades(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """From -1 to 1: by the square root from zero, or evenly over a range that is far from that."""
    if low > 0 or high < 0:
        return np.sign(values) * ((np.abs(values) - min(abs(low), abs(high))) / (high - low) + 1e-3)
    return np.asarray(np.sign(values) * np.sqrt(np.abs(values) / (max(high, -low) or 1)))


def _image(values: np.ndarray, left: float, width: float, bottom: float) -> str:
    """The cells: blue if positive, orange if negative, and red if not finite, as in heat.ts."""
    finite = np.isfinite(values)
    strength = np.where(finite, np.abs(values).clip(max=1), 1)
    alpha = np.where(values == 0, 0, 20 + 235 * strength).astype(np.uint8)
    pixels = np.dstack([_RGB[np.where(finite, values < 0, 2)], alpha])
    zoom = max(1, 128 // max(values.shape))  # some viewers blur an image that they enlarge
    source = images.data_uri(pixels.repeat(zoom, 0).repeat(zoom, 1))
    box = f'x="{left}" y="{_TOP}" width="{width}" height="{bottom - _TOP:.0f}"'
    return (
        f'<image {box} href="{source}" preserveAspectRatio="none" image-rendering="pixelated"/>'
        f'<rect {box} fill="none" stroke="{INK}" opacity=".4"/>'
    )


def _below(ticks: list[tuple[float, str]], bottom: float) -> list[str]:
    room = (ticks[1][0] - ticks[0][0]) if len(ticks) > 1 else _WIDTH
    if 6 * max(len(label) for _, label in ticks) <= room:
        return [text(x, bottom + 13, label, 'text-anchor="middle"') for x, label in ticks]
    turned = 'text-anchor="end" transform="rotate(-40 {:.0f} {:.0f})"'
    return [text(x, bottom + 10, label, turned.format(x, bottom + 10)) for x, label in ticks]
