"""Devices: choosing them, sharing a batch out, and mapping over them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from vcc_jax.errors import UserError
from vcc_jax.runtime.compilation_cache import use_compilation_cache
from vcc_jax.runtime.heap import trim_after_compiling
from vcc_jax.runtime.hosts import refuse_idle_gpus

AXIS = "devices"
MAX_VIRTUAL_DEVICES = 64


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of all processes, grouped by process."""

    all: tuple[Any, ...]

    @functools.cached_property
    def local(self) -> list[int]:
        """This process's places in `all`."""
        return [place for place, device in enumerate(self.all) if device.process_index == jax.process_index()]

    @property
    def are_virtual(self) -> bool:
        return self.all[0].platform == "cpu" and len(self.local) > 1

    def describe(self) -> str:
        count, first = len(self.all), self.all[0]
        virtual = "virtual " if self.are_virtual else ""
        hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        return f"{count} {virtual}{first.device_kind} device{'s' * (count > 1)}{hosts}"

    def slots(self, batch_size: int, microbatches: int = 1) -> Int[np.ndarray, "local microbatches rows"]:
        """Which example of a batch goes in each of this process's rows; -1 is padding.

        Microbatches are cut first, so that their members do not depend on the device count.
        """
        size = batch_size // microbatches
        rows = math.ceil(size / len(self.all))
        places = np.arange(batch_size).reshape(microbatches, size)
        padded = np.pad(places, ((0, 0), (0, rows * len(self.all) - size)), constant_values=-1)
        return padded.reshape(microbatches, len(self.all), rows).swapaxes(0, 1)[self.local]

    def _put(self, tree: Any, spec: PartitionSpec, may_alias: bool | None = None) -> Any:
        mesh = Mesh(np.array([self.all[place] for place in self.local]), (AXIS,))
        return jax.device_put(tree, NamedSharding(mesh, spec), may_alias=may_alias)

    def replicate(self, tree: Any) -> Any:
        """A copy on every local device. It never aliases its source, so it may be donated."""
        return self._put(tree, PartitionSpec(), may_alias=False)

    def shard(self, tree: Any) -> Any:
        """Sends row i of each array to local device i."""
        return self._put(tree, PartitionSpec(AXIS))

    def pmap(self, function: Callable[[Any, Any, Any], Any], donate: bool = False) -> Any:
        """Maps `function(replicated state, sharded batch, replicated extras)`, whose result all devices share."""
        return jax.pmap(
            function,
            AXIS,
            in_axes=(None, 0, None),
            out_axes=None,
            devices=self.all,
            donate_argnums=(0,) if donate else (),
        )


def reserve_virtual_devices(count: int | None) -> None:
    """On a CPU, makes `count` devices. That is possible only before JAX's first computation."""
    if count is not None and count > MAX_VIRTUAL_DEVICES:
        raise UserError(f"--devices is limited to {MAX_VIRTUAL_DEVICES} for each process.")
    if count is not None and count > 1:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def select_devices(count: int | None = None) -> Devices:
    """The first `count` devices of every process (default: all), with the compilation cache switched on."""
    if count is not None and count < 1:
        raise UserError("--devices must be at least 1.")
    reserve_virtual_devices(count)
    refuse_idle_gpus(count)
    local = jax.local_devices()
    if count is not None and count > len(local):
        hint = " Virtual CPU devices must be asked for before JAX's first computation." * (
            local[0].platform == "cpu"
        )
        raise UserError(f"{count} devices were asked for, but there are {len(local)}.{hint}")
    use_compilation_cache()
    trim_after_compiling()
    groups = (jax.local_devices(process_index=index)[:count] for index in range(jax.process_count()))
    return Devices(tuple(device for group in groups for device in group))
