"""Training examples that stay on the devices, where batches are gathered from them.

Every device holds each distinct value of a field once, for all the runs in this process. Runs that differ in their
gaze or their cases therefore share the images, and empty masks take no room.
"""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Shaped, UInt32

from vcc_jax.batches.bags import BagInput
from vcc_jax.batches.examples import DeviceExamples, stack
from vcc_jax.batches.inputs import CaseExamples
from vcc_jax.batches.sampler import BatchIndices, Load
from vcc_jax.parallel import map_with_progress

_CHUNK = 2**25  # The bytes of a field that wait on the host before they are sent.
_BY_PATCH = (
    "pixels",
    "windows",
    "mask",
    "stored",
)  # With "patch_valid", a bag's fields that shuffling moves.


class _Column:
    """The distinct values of one field. They are flat, since a TPU would pad an axis of three colours."""

    def __init__(self) -> None:
        self.rows: dict[bytes, int] = {}  # By the value's digest.
        self.values: Shaped[Array, "rows size"] | None = None


class _Addition:
    """Values on their way into a column, which changes only once all have arrived."""

    def __init__(self, column: _Column, mesh: Mesh) -> None:
        self.column, self.size = column, 0  # In bytes.
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._rows = dict(column.rows)
        self._sent = [] if column.values is None else [column.values]
        self._waiting: list[np.ndarray] = []

    def row_of(self, value: np.ndarray, digest: bytes) -> int:
        if digest not in self._rows:
            self._rows[digest] = len(self._rows)
            self._waiting.append(value.ravel())
            self.size += value.nbytes
            if len(self._waiting) * value.nbytes >= _CHUNK:
                self._send()
        return self._rows[digest]

    def _send(self) -> None:
        self._sent.append(jax.device_put(np.stack(self._waiting), self._everywhere))
        self._waiting = []

    def finish(self) -> None:
        if self._waiting:
            self._send()
        self.column.values = self._sent[0] if len(self._sent) == 1 else jax.lax.concatenate(self._sent, 0)
        self.column.rows, self._sent = self._rows, []


class _Form(NamedTuple):
    """Of one example."""

    tree: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    patches: int  # How many are shuffled, or 0.


def _shuffled(bags: DeviceExamples, order: Int[Array, "*layout patches"]) -> DeviceExamples:
    """What `BagInput.example` does on the host."""

    def take(places: Array, patches: Array) -> Array:
        places = jnp.expand_dims(places, range(places.ndim, patches.ndim))
        return jnp.take_along_axis(patches, places, order.ndim - 1, mode="clip")

    valid = take(order, bags["patch_valid"])
    fields = {name: own for name, own in bags.items() if name in _BY_PATCH}
    moved = jax.tree.map(functools.partial(take, jnp.where(valid, order, 0)), fields)
    return bags | moved | {"patch_valid": valid}


@functools.lru_cache(maxsize=8)
def _gatherer(mesh: Mesh, form: _Form) -> jax.stages.Wrapped:
    def gather(columns: Sequence[Array], table: UInt32[Array, "*layout entries"]) -> DeviceExamples:
        leaves = [
            jnp.take(column, table[..., number], 0, mode="clip").reshape(*table.shape[:-1], *shape)
            for number, (column, shape) in enumerate(zip(columns, form.shapes, strict=True))
        ]
        examples = form.tree.unflatten(leaves)
        if form.patches:
            examples = _shuffled(examples, table[..., len(columns) : -2])
        return examples | {"position": table[..., -2], "valid": table[..., -1] > 0}

    by_device = PartitionSpec(*mesh.axis_names)
    return jax.jit(
        jax.shard_map(gather, mesh=mesh, in_specs=(PartitionSpec(), by_device), out_specs=by_device)
    )


class Resident:
    """The examples of some cases. The devices' memory is free again once no run holds one of these."""

    def __init__(
        self, mesh: Mesh, form: _Form, columns: Sequence[_Column], places: UInt32[np.ndarray, "cases fields"]
    ) -> None:
        self._mesh, self._form, self._columns, self._places = mesh, form, columns, places

    def gather(self, rows: BatchIndices) -> DeviceExamples:
        """Queues the work and returns. All that the devices need to know travels in one small array."""
        parts = [self._places[rows.cases]]
        if self._form.patches:
            orders = [
                rows.rng(one).permutation(self._form.patches) for one in rows.positions.ravel().tolist()
            ]
            parts.append(np.reshape(orders, (*rows.cases.shape, -1)))
        parts += [rows.wrapped_positions[..., None], rows.valid[..., None]]
        table = np.concatenate(parts, -1).astype(np.uint32)
        return _gatherer(self._mesh, self._form)([column.values for column in self._columns], table)


_lock = threading.Lock()
_columns: weakref.WeakValueDictionary[tuple[object, ...], _Column] = weakref.WeakValueDictionary()
_residents: weakref.WeakValueDictionary[tuple[object, ...], Resident] = weakref.WeakValueDictionary()


def resident_bytes() -> int:
    """What all runs' examples take on each device."""
    return sum(column.values.nbytes for column in _columns.values() if column.values is not None)


def keep_on_devices(examples: CaseExamples, load: Load, mesh: Mesh, room: float) -> Resident | None:
    """The training cases of `examples`, as `load` gives them, or None if all runs' would exceed `room` bytes."""
    # Runs that differ only in their seed need not even read the cases again.
    source = mesh, examples.dataset, examples.kind, None if load is examples else load
    with _lock, jax.enable_x64(False):
        resident = _residents.get(source) or _upload(examples, load, mesh, room - resident_bytes())
        if resident:
            _residents[source] = resident
        return resident


def _upload(examples: CaseExamples, load: Load, mesh: Mesh, room: float) -> Resident | None:
    def read(case: int) -> list[tuple[np.ndarray, bytes]]:
        leaves = jax.tree.leaves(stack([load(case, None)], examples.longest))
        values = [leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf for leaf in leaves]
        return [(value, hashlib.sha256(value.tobytes()).digest()) for value in values]

    cases, kind = examples.dataset.indices("train").tolist(), examples.kind
    first, tree = jax.tree.flatten_with_path(stack([load(cases[0], None)], examples.longest))
    patches = kind.bag_size if isinstance(kind, BagInput) and kind.shuffle else 0
    form = _Form(tree, tuple(leaf.shape[1:] for _, leaf in first), patches)
    keys = [(mesh, path, leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for path, leaf in first]
    additions = [_Addition(_columns.setdefault(key, _Column()), mesh) for key in keys]

    places = np.zeros((len(examples.dataset), len(additions)), np.uint32)
    with contextlib.closing(map_with_progress(read, cases, "Sending cases to the devices")) as loaded:
        for case, fields in zip(cases, loaded, strict=True):
            places[case] = [own.row_of(*field) for own, field in zip(additions, fields, strict=True)]
            if sum(addition.size for addition in additions) > room:
                return None
    for addition in additions:
        addition.finish()
    return Resident(mesh, form, [addition.column for addition in additions], places)
