"""What differs between kinds of chips: their peak speed, and how they count their memory."""

import math
from collections.abc import Mapping

import numpy as np

# The makers' figures for dense 16-bit products, in TFLOP/s, by the start of JAX's `device_kind`.
# On TPU v2, v3 and 7x a device is half a chip.
_PEAKS = {
    "TPU v2": 23,
    "TPU v3": 61.5,
    "TPU v4": 275,
    "TPU v4 lite": 138,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v5e": 197,
    "TPU v5 lite": 197,
    "TPU v6e": 918,
    "TPU v6 lite": 918,
    "TPU7x": 1153.5,
    "Tesla T4": 65,
    "NVIDIA L4": 121,
    "NVIDIA A100": 312,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
}
_LANES, _SUBLANE_BYTES = 128, 32  # a TPU's tile: 8 x 128 of 32 bits, or more rows of fewer


def peak_flops(device_kind: str) -> float | None:
    """One device's peak FLOP/s, by the longest name whose whole words match: an L40 is no L4."""
    words = device_kind.replace("-", " ") + " "
    names = [name for name in _PEAKS if words.startswith(name + " ")]
    return _PEAKS[max(names, key=len)] * 1e12 if names else None


def peak_bytes(platform: str, stats: Mapping[str, int]) -> int:
    """The peak in `memory_stats()`. On a TPU, programs reserve activations beside the arrays."""
    reserved = stats.get("peak_bytes_reserved", 0) if platform == "tpu" else 0
    peak = stats.get("peak_bytes_in_use", 0) + reserved
    return min(peak, stats.get("bytes_limit") or peak)  # the two peaks may lie apart in time


def matrix_bytes(platform: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """What an array takes at most if it lies on a device with its rows flattened."""
    rows, columns, size = math.prod(shape[:1]), math.prod(shape[1:]), dtype.itemsize
    if platform != "tpu":
        return rows * columns * size
    if len(shape) < 2:
        return _rounded_up(rows * size, _SUBLANE_BYTES * _LANES)
    return _rounded_up(rows * size, _SUBLANE_BYTES) * _rounded_up(columns, _LANES)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
