"""Two small data sets for trying nbtrain. Each is a pair of dicts, for training and for testing."""

import os
from pathlib import Path

import numpy as np

__all__ = ["digits", "fashion_mnist"]

_Split = dict[str, np.ndarray]


def digits() -> tuple[_Split, _Split]:
    """The 1,797 UCI handwritten digits, which ship with nbtrain: every fifth one is for testing.

    `"image"` is float32 `[rows, 64]`, 8 by 8 pixels from 0 to 1, and `"label"` is int32 `[rows]`.

    E. Alpaydin and C. Kaynak (1998), Optical Recognition of Handwritten Digits, UCI Machine
    Learning Repository, https://doi.org/10.24432/C50P49. Licence: CC BY 4.0.

    >>> train, test = digits()
    >>> train["image"].shape, test["label"].shape
    ((1437, 64), (360,))
    """
    table = np.loadtxt(Path(__file__).parent / "digits.csv.gz", np.int32, delimiter=",")
    held_out = np.arange(len(table)) % 5 == 0
    train, test = (
        {"image": table[rows, :64].astype(np.float32) / 16, "label": table[rows, 64]}
        for rows in (~held_out, held_out)
    )
    return train, test


def fashion_mnist(dir: str | os.PathLike[str] | None = None) -> tuple[_Split, _Split]:
    """Zalando's 60,000 and 10,000 pictures of clothes (MIT licence).

    `"image"` is float32 `[rows, 28, 28, 1]` from 0 to 1, and `"label"` is int32 `[rows]`.

    The four IDX files, gzipped or not, are read from `dir`; else from Debian's package
    `dataset-fashion-mnist`; else from your cache folder, where they are downloaded once.
    """
    from nbtrain.datasets import _fashion

    train, test = (
        {
            "image": _fashion.read(dir, f"{split}-images-idx3-ubyte")[..., None] / np.float32(255),
            "label": _fashion.read(dir, f"{split}-labels-idx1-ubyte").astype(np.int32),
        }
        for split in ("train", "t10k")
    )
    return train, test
