"""The mesh: what a replica is, and where batches and state lie."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nbtrain.engine import chips, jax_internals

_HOST_BYTES: int = psutil.virtual_memory().total


@contextlib.contextmanager
def no_context_mesh() -> Iterator[None]:
    """Suspend the user's `jax.set_mesh`, under which JAX refuses arrays of another mesh."""
    with jax.set_mesh(jax_internals.NO_MESH):
        yield


class MeshConfig:
    """A mesh, and the `axis` of its replicas. By default that is "data", or else the first."""

    def __init__(self, mesh: Mesh | None, fsdp: bool, axis: str | None = None) -> None:
        if mesh is not None and not (isinstance(mesh, Mesh) and mesh.axis_names):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh with an axis, not {mesh!r:.80}. "
                'For example: jax.make_mesh((4, 2), ("data", "model")).'
            )
        devices = np.array(jax.devices()) if mesh is None else mesh.devices
        names = ("data",) if mesh is None else mesh.axis_names
        # With automatic axes, the user's code sees plain global arrays, as on one device.
        self.jax_mesh = Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names))
        self.axis = axis or ("data" if "data" in names else names[0])
        self.num_replicas: int = self.jax_mesh.shape[self.axis]
        self.fsdp = fsdp
        self.replicated = NamedSharding(self.jax_mesh, PartitionSpec())
        by_replica = np.moveaxis(devices, names.index(self.axis), 0)
        self.replicas: list[list[Any]] = by_replica.reshape(self.num_replicas, -1).tolist()
        self.platform: str = devices.flat[0].platform
        self.compile_only = jax_internals.is_compile_only(devices.flat[0])
        self.several_hosts = not self.compile_only and not self.replicated.is_fully_addressable

    @classmethod
    def implied_by(cls, weights: list[tuple[Any, Any]], fsdp: bool) -> "MeshConfig":
        """The mesh that is set, or else the one on which some weights are split, or else all
        devices. Each weight comes with its annotation."""
        split = [x.sharding for x, _ in weights if is_split(x)]
        of_weights = [one.mesh for one in split if isinstance(one.mesh, Mesh)]
        meshes = [jax_internals.context_mesh(), *of_weights]
        if (mesh := next((one for one in meshes if one.axis_names), None)) is None:
            return cls(None, fsdp)
        specs = [one.spec for one in split] + [spec for _, spec in weights if spec]
        used = set(jax.tree.leaves([tuple(spec) for spec in specs]))
        free = [name for name in mesh.axis_names if name not in used]
        if "data" in mesh.axis_names:
            return cls(mesh, fsdp)
        if not free:
            raise ValueError(
                f"Each axis of the mesh {dict(mesh.shape)} splits some weight, so it is not clear "
                'which is to split the batch. Name that one "data", or pass mesh=, whose first '
                "axis then does."
            )
        return cls(mesh, fsdp, max(free, key=mesh.shape.__getitem__))

    def check_runnable(self) -> None:
        if self.compile_only:
            raise ValueError("This mesh is a topology that can only be compiled for. Use dry_run.")

    def by_rows(self, axis: int = 0) -> NamedSharding:
        return NamedSharding(self.jax_mesh, PartitionSpec(*[None] * axis, self.axis))

    def rows_per_replica(self, rows: int) -> int:
        return -(-rows // self.num_replicas)

    def padded(self, rows: int) -> int:
        return self.rows_per_replica(rows) * self.num_replicas

    def constrain(self, array: jax.Array, sharding: NamedSharding) -> jax.Array:
        alone = self.jax_mesh.size == 1
        return array if alone else jax.lax.with_sharding_constraint(array, sharding)

    def fetched(self, array: jax.Array, struct: jax.ShapeDtypeStruct) -> jax.Array:
        """Within a program, a state array in the device's own memory, wherever it is kept."""
        is_there = struct.sharding.memory_kind == self.replicated.memory_kind
        return array if is_there else jax.device_put(array, jax.memory.Space.Device)

    def stored(self, array: jax.Array, struct: jax.ShapeDtypeStruct) -> jax.Array:
        """Within a program, a state array back where it is kept: the inverse of `fetched`."""
        if struct.sharding.memory_kind == self.replicated.memory_kind:
            return self.constrain(array, struct.sharding)
        return jax.device_put(array, struct.sharding)

    def for_the_user(self, arrays: list[Any]) -> list[Any]:
        """The same buffers, with the axis types of a `jax.set_mesh` of this shape."""
        context = jax.sharding.get_abstract_mesh()
        if context.shape != self.jax_mesh.shape or context.axis_types == self.jax_mesh.axis_types:
            return arrays
        mesh = Mesh(self.jax_mesh.devices, self.jax_mesh.axis_names, axis_types=context.axis_types)
        is_real = [isinstance(x, jax.Array) for x in arrays]  # a restore leaves shapes for a while
        pairs = zip(arrays, is_real, strict=True)
        return [put(x, x.sharding.update(mesh=mesh)) if real else x for x, real in pairs]

    def sharding_for(self, leaf: Any, annotation: PartitionSpec | None) -> NamedSharding:
        """A state array's own placement, or else its annotation, and under fsdp one more split."""
        if is_split(leaf) and leaf.sharding.mesh.shape == self.jax_mesh.shape:
            annotation = leaf.sharding.spec
        entries = list(annotation or ())
        if len(entries) > leaf.ndim:  # such as Adafactor's statistics of an annotated matrix
            entries = []
        entries += [None] * (leaf.ndim - len(entries))
        axes = [self._usable(entry, size) for entry, size in zip(entries, leaf.shape, strict=True)]
        if self.fsdp and not any(self.axis in names for names in axes):
            free = [
                i for i, size in enumerate(leaf.shape) if self._usable((*axes[i], self.axis), size)
            ]
            if free:
                best = max(free, key=lambda i: (not axes[i], leaf.shape[i]))
                axes[best] += (self.axis,)
        while axes and not axes[-1]:
            axes.pop()
        spec = PartitionSpec(*(names or None for names in axes))
        memory_kind = getattr(getattr(leaf, "sharding", None), "memory_kind", None)
        return NamedSharding(self.jax_mesh, spec, memory_kind=memory_kind)

    def describe(self) -> str:
        """All about the devices that a result's bits depend on."""
        shape = " x ".join(str(size) for size in self.jax_mesh.shape.values() if size > 1) or "1"
        return f"{shape} {self.replicas[0][0].device_kind}{' with fsdp' * self.fsdp}"

    def device_names(self) -> list[str]:
        return [
            f"{first.platform}:{first.id}" + (f" +{len(rest)}" if rest else "")
            for first, *rest in self.replicas
        ]

    def memory(self) -> list[list[int]]:
        """Peak and limit in bytes for each replica, where the backend gives them, else zeros."""
        found = [self._memory_stats(devices[0]) for devices in self.replicas]
        pairs = [[chips.peak_bytes(self.platform, x), x.get("bytes_limit", 0)] for x in found]
        return pairs if any(map(any, pairs)) else []

    def memory_limit(self) -> int | None:
        return max((limit for _, limit in self.memory()), default=0) or None

    def peak_flops(self) -> float | None:
        """The peak FLOP/s of all devices together, where their maker publishes it."""
        one = chips.peak_flops(self.replicas[0][0].device_kind)
        return one and one * self.jax_mesh.size

    def room_for_data(self) -> int:
        """The bytes that all `Arrays` together may take on each device."""
        return self._device_bytes // 4

    def room_for_a_stack(self) -> int:
        """The bytes of batches that may travel to each device at once. They wait on the host."""
        return min(self._device_bytes // 64, _HOST_BYTES // 32 // self.num_replicas)

    @functools.cached_property
    def _device_bytes(self) -> int:
        """A device's whole memory, never what is free, so that all fits make the same choices."""
        return self.memory_limit() or _HOST_BYTES // self.jax_mesh.size

    def _memory_stats(self, device: Any) -> dict[str, int]:
        local = not self.compile_only and device.process_index == jax.process_index()
        return (device.memory_stats() if local else None) or {}

    def _usable(self, entry: Any, size: int) -> tuple[str, ...]:
        names = entry if isinstance(entry, tuple) else (entry,)
        names = tuple(name for name in names if self.jax_mesh.shape.get(name, 1) > 1)
        return names if size % math.prod(self.jax_mesh.shape[name] for name in names) == 0 else ()


def put(array: Any, sharding: Any) -> jax.Array:
    """Place an array that every process holds whole, or that is on the devices already."""
    if getattr(array, "sharding", None) == sharding:
        return array
    with no_context_mesh():
        if is_key(array) and not sharding.is_fully_addressable:
            data = put(jax.random.key_data(array), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
        if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
            return jax.device_put(array, sharding)
        whole = np.asarray(array)
        placed = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        return retyped(placed, placed.dtype, is_weak(array))


def fetched(arrays: list[Any]) -> list[Any]:
    """The arrays in the devices' own memory, also those that are kept in the host's."""

    def fetch(array: jax.Array, given: Any) -> Any:
        if (there := NamedSharding(given.mesh, given.spec)).memory_kind == given.memory_kind:
            return array
        with no_context_mesh():  # a plain transfer refuses the layout that a step has given it
            return jax.jit(lambda x: jax.device_put(x, there), out_shardings=there)(array)

    return [fetch(array, array.sharding) for array in arrays]


@no_context_mesh()
def retyped(leaf: Any, dtype: Any, weak: bool) -> Any:
    if (leaf.dtype, is_weak(leaf)) == (dtype, weak):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype, weak_type=weak)
    return put(jax_internals.retyped(leaf, dtype, weak), leaf.sharding)


def struct_of(leaf: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=is_weak(leaf))


def is_weak(array: Any) -> bool:
    """Whether it takes the dtype of what it meets, as a Python number does."""
    return bool(getattr(array, "weak_type", False))


def is_split(array: Any) -> bool:
    sharding = getattr(array, "sharding", None)
    return isinstance(sharding, NamedSharding) and any(sharding.spec)


def is_key(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def check_range(name: str, array: np.ndarray, dtype: np.dtype) -> None:
    """Refuse integers that do not fit. JAX narrows them silently, turning ids into other ids."""
    if dtype != array.dtype and array.size and jax.numpy.issubdtype(dtype, np.integer):
        low, high, limits = int(array.min()), int(array.max()), jax.numpy.iinfo(dtype)
        if low < limits.min or high > limits.max:
            wider = "turn on jax_enable_x64" if array.itemsize > 4 else f"use {array.dtype}"
            raise ValueError(
                f"{name} holds {low if low < limits.min else high}, which does not fit {dtype}. "
                f"Renumber the values, leave them out, or {wider}."
            )
