"""How much memory a compiled program needs, and how much a device has."""

import os

import jax
import psutil

from vcc_jax.parallel import usable_cores

_USABLE_SHARE = 0.8  # The rest is for batches, validation and the allocator's gaps.


def bytes_in(arrays: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def scratch_bytes(compiled: jax.stages.Compiled) -> int:
    """What a call needs on one device beyond its arguments."""
    found = compiled.memory_analysis()
    assert found is not None, "XLA knows the memory of a compiled program"
    return found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes


def total_bytes(compiled: jax.stages.Compiled) -> int:
    """With its arguments."""
    found = compiled.memory_analysis()
    assert found is not None, "XLA knows the memory of a compiled program"
    return found.argument_size_in_bytes + scratch_bytes(compiled)


def room_on(devices: list[jax.Device]) -> float:
    """The bytes that each of this process's devices can still be given."""
    if statistics := devices[0].memory_stats():
        return _USABLE_SHARE * statistics["bytes_limit"] - statistics["bytes_in_use"]
    # A worker or a job that has some of the cores gets as large a part of the memory.
    share = usable_cores() / (os.cpu_count() or 1)
    return _USABLE_SHARE * share * psutil.virtual_memory().available / len(devices)
