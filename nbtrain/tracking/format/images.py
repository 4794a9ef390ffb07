"""Arrays that are meant to be seen as pictures."""

import base64
import colorsys
import contextlib
import io
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from nbtrain._optional import is_instance

_CHANNELS = (1, 3, 4)
_INDIRECT_MODES = ("P", "PA", "LA", "CMYK", "YCbCr", "HSV")  # Pillow's, whose numbers are not RGB
_MAX_CAPTION = 2000
_CLASSES, _UNLABELLED = 32, 255

Limits = tuple[float, float] | None


@dataclass(frozen=True, eq=False, repr=False)
class Image:
    """Marks an array as a picture, for `run.log`. `run.tensor` gives back the array itself.

    The shape is `[H, W]`, `[H, W, C]` or `[C, H, W]` with 1, 3 or 4 channels, or a batch of
    these, which is shown as a grid. Floats from 0 to 1 and integers from 0 to 255 are shown as
    they are; any other range is stretched. One channel of small integers is a class mask, and
    each class gets a colour. A matplotlib figure or a Pillow image may stand for the array.
    `caption` stands below the picture; a batch may have one for each. `range`, such as `(-1, 1)`,
    gives the values of black and of white. An `Image` may also be a cell of a logged table.

    >>> Image(np.zeros((8, 28, 28))).array.shape
    (8, 28, 28)
    """

    array: Any
    _: KW_ONLY
    caption: str | Sequence[str] | None = None
    range: Limits = None

    def __post_init__(self) -> None:
        vars(self).update(array=_as_array(self.array), range=_checked_range(self.range))
        shape = tuple(np.shape(self.array))
        batch = len(shape) == 4 and (shape[1] in _CHANNELS or shape[3] in _CHANNELS)
        if 0 in shape or not (len(shape) in (2, 3) or batch):
            raise ValueError(
                f"Image got the shape {shape}. It takes [H, W], [H, W, C] or [C, H, W] with 1, 3 "
                "or 4 channels, or a batch of these. Log other arrays without Image."
            )
        given = getattr(self.caption, "tolist", lambda: self.caption)()
        if isinstance(given, list | tuple):
            vars(self).update(caption=(given := tuple(map(str, given))))
            if len(given) != (count := len(_as_batch(np.asarray(self.array)))):
                raise ValueError(
                    f"Image got {len(given)} captions for the shape {shape}, which is read as "
                    f"{count} picture{'s' * (count > 1)}. Give one for each, or one string. "
                    "[N, H, W, 1] is always a batch."
                )
        if not isinstance(given, str | tuple | None) or len(self._caption()) > _MAX_CAPTION:
            raise ValueError(
                f"caption must be a string, or a list with one for each picture, of at most "
                f"{_MAX_CAPTION:,} characters in all, not {given!r:.60}."
            )

    def __repr__(self) -> str:
        return f"<Image {' × '.join(map(str, np.shape(self.array)))}>"

    @classmethod
    def _each(cls, pictures: Any) -> np.ndarray:
        """An object array with an Image of each, for pictures whose shape is known to be fine."""
        found = np.fromiter((object.__new__(cls) for _ in pictures), object, len(pictures))
        for image, array in zip(found, pictures, strict=True):
            object.__setattr__(image, "array", array)
        return found

    def _caption(self) -> str:
        """The caption as one text. Several stand as their pictures do, a line for each row."""
        if not isinstance(self.caption, tuple):
            return str(self.caption or "")
        width = _grid_width(len(self.caption))
        starts = range(0, len(self.caption), width)
        return "\n".join(" | ".join(self.caption[i : i + width]) for i in starts)


def _checked_range(given: Any) -> Limits:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        low, high = map(float, () if isinstance(given, str) else given)
        if 0 < high - low < math.inf:
            return low, high
    raise ValueError(f"range must be a low and a high number, such as (-1, 1), not {given!r:.60}.")


def reading(array: np.ndarray) -> str:
    """How an `Image`'s array is shown, where its shape allows several ways."""
    channels_first = array.ndim == 3 and array.shape[2] not in _CHANNELS
    if channels_first and (channels := _as_batch(array).shape[3]) > 1:
        return f"read as {'RGBA'[:channels]}; for several grey pictures, log array[..., None]"
    return ""


def is_picture(value: Any) -> bool:
    """Whether the value is a Pillow image, or a figure, Axes or seaborn grid of matplotlib's."""
    return hasattr(type(value), "getbands") or _figure(value) is not None


def pictures_in(value: Any) -> list[Any]:
    """The items of a list of pictures. Empty for all else."""
    if not isinstance(value, list | tuple):
        return []
    return list(value) if all(isinstance(x, Image) or is_picture(x) for x in value) else []


def _figure(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object and value.size:  # of subplots
        value = value.flat[0]
    has_one = type(value).__module__.startswith(("matplotlib.", "mpl_toolkits.", "seaborn."))
    figure = getattr(value, "figure", value) if has_one else value
    return figure if is_instance(figure, "matplotlib.Figure") else None


def _as_array(image: Any) -> Any:
    if isinstance(image, list | tuple) and any(map(is_picture, image)):
        return np.stack(list(map(_as_array, image)))
    if (figure := _figure(image)) is not None:
        import PIL.Image

        figure.savefig(drawn := io.BytesIO(), format="png", bbox_inches="tight", transparent=False)
        image = PIL.Image.open(drawn)
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
        return np.asarray(image.convert("RGB"))
    if not hasattr(image, "__array_interface__") or hasattr(image, "shape"):
        return image
    if getattr(image, "mode", None) in _INDIRECT_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def may_be_mask(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or _as_batch(array).shape[3] != 1:
        return False
    return bool(array.max(where=array != _UNLABELLED, initial=0) < _CLASSES)


def is_mask(array: np.ndarray) -> bool:
    """Whether an image holds class numbers, which as shades of grey would all be black. Of 0 and 1
    alone it is black and white."""
    if not may_be_mask(array):
        return False
    highest = array.max(where=array != _UNLABELLED, initial=0)
    return bool(highest > 1 or (highest == 1 and (array.max() > 1 or array.min() < 0)))


def classes(mask: np.ndarray) -> dict[str, str]:
    """The names and the colours of the classes in a mask."""
    found = np.unique(np.where(mask < 0, _UNLABELLED, mask.astype(int))).tolist()
    names = ("no label" if one == _UNLABELLED else f"class {one}" for one in found)
    return dict(zip(names, (f"#{bytes(x).hex()}" for x in _class_colours()[found]), strict=True))


def pixels(array: np.ndarray, limits: Limits = None, as_mask: bool | None = None) -> np.ndarray:
    """An `Image`'s array as one uint8 picture, `[H, W, C]`."""
    if as_mask is None:
        as_mask = limits is None and is_mask(array)
    array = _as_batch(array)
    if as_mask:
        array = _class_colours()[np.where(array < 0, _UNLABELLED, array.astype(int))[..., 0]]
    elif limits or array.dtype != np.uint8 or array.max() == 1:
        usual = 0, 255 if array.dtype.kind in "iu" and array.max() > 1 else 1
        low, high = limits or usual
        array = np.nan_to_num(np.real(array).astype(np.float64), nan=low, posinf=high, neginf=low)
        if limits is None and not low <= array.min() <= array.max() <= high:
            low, high = array.min(), array.max()
        array = np.rint((array.clip(low, high) - low) / ((high - low) or 1) * 255).astype(np.uint8)
    count, height, width, channels = array.shape
    if count == 1:
        return np.asarray(array[0])
    columns = _grid_width(count)
    cells = np.pad(array, ((0, -count % columns), (0, 1), (0, 1), (0, 0)), constant_values=128)
    grid = cells.reshape(-1, columns, height + 1, width + 1, channels).transpose(0, 2, 1, 3, 4)
    return grid.reshape(-1, columns * (width + 1), channels)[:-1, :-1]


def _grid_width(count: int) -> int:
    return count if count <= 8 else math.ceil(math.sqrt(2 * count))


def _as_batch(array: np.ndarray) -> np.ndarray:
    """An image as `[N, H, W, C]`. `[4, H, W]` is RGBA only if its alpha is mostly opaque."""
    if array.ndim == 2:
        array = array[None, ..., None]
    elif array.ndim == 3:
        is_alpha = len(array) != 4 or (array[3] == array.max()).mean() >= 0.5
        single = (len(array) in _CHANNELS and is_alpha) or array.shape[2] in _CHANNELS
        array = array[None] if single else array[..., None]
    return array if array.shape[3] in _CHANNELS else array.transpose(0, 2, 3, 1)


def _class_colours() -> np.ndarray:
    """A mask's palette: black for 0, white for unlabelled, and distant hues for neighbours."""
    hues = (colorsys.hsv_to_rgb(i * 0.382 % 1, 0.75, 1 - 0.2 * (i % 3)) for i in range(1, 255))
    return np.rint(255 * np.array([(0, 0, 0), *hues, (1, 1, 1)])).astype(np.uint8)


def png(picture: np.ndarray) -> bytes:
    return _encoded(picture, max(picture.shape[:2]), "png", blends=True)


def data_uri(
    picture: np.ndarray,
    side: int = 1024,
    room: int = 48_000,
    *,
    may_lose: bool = False,
    blends: bool = True,
) -> str:
    """A PNG with at most so many pixels a side, and with fewer if it needs over `room` bytes. If it
    `may_lose` detail, it first becomes a WebP. Unless it `blends`, each pixel is one of its own."""
    side, kind = min(side, max(picture.shape[:2])), "png"
    while len(data := _encoded(picture, side, kind, blends=blends)) > room:
        if may_lose and kind == "png":
            kind = "webp"
        else:
            side = int(side * 0.9 * (room / len(data)) ** 0.5)
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _encoded(picture: np.ndarray, side: int, kind: str, *, blends: bool) -> bytes:
    import PIL.Image

    image = PIL.Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    ways = PIL.Image.Resampling
    image.thumbnail((side, side), ways.BICUBIC if blends else ways.NEAREST)
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def histogram(values: np.ndarray, buckets: int = 30) -> np.ndarray:
    """The finite values as rows of left edge, right edge and count: TensorBoard's layout."""
    finite = np.clip(values[np.isfinite(values)], -1e300, 1e300)
    if not finite.size:
        return np.zeros((0, 3))
    low, high = finite.min(), finite.max()
    if low == high:
        return np.array([[low, high, finite.size]])
    edges = np.linspace(low, high, buckets + 1)
    index = np.minimum(((finite - low) / (high - low) * buckets).astype(int), buckets - 1)
    return np.stack([edges[:-1], edges[1:], np.bincount(index, minlength=buckets)], axis=1)
