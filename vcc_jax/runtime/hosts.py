"""Several processes as one job, through jax.distributed."""

import functools
import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from vcc_jax.errors import UserError

# How long the others wait for a process that has stopped answering, before they exit.
HEARTBEAT_TIMEOUT_S = 30


def join_hosts(hosts: str, processes: int | None = None, process_id: int | None = None) -> None:
    """`hosts` is "slurm", "tpu" or the first process's HOST:PORT. Call it before any computation."""
    join = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S)
    if hosts == "slurm":
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise UserError("--hosts slurm must be started by srun.")
        join(cluster_detection_method="slurm", local_device_ids=_gpus_of_lone_task())
    elif hosts == "tpu":
        join()  # JAX asks the cloud's metadata server, which is why this is never the default.
    elif ":" not in hosts or processes is None or process_id not in range(processes):
        raise UserError("--hosts is slurm, tpu, or HOST:PORT with --processes N and --process-id 0 to N-1.")
    else:
        join(
            coordinator_address=hosts,
            coordinator_bind_address=hosts,
            num_processes=processes,
            process_id=process_id,
            cluster_detection_method="deactivate",
        )


def _gpus_of_lone_task() -> range | None:
    """All of a node's GPUs, if the node runs one task. JAX would give each task one GPU only."""
    one_task_a_node = os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
    gpus = _allocated_gpus()
    return range(gpus) if one_task_a_node and gpus else None


def _allocated_gpus() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return len([name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")])
    return int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def refuse_idle_gpus(asked: int | None) -> None:
    """An allocation that would go unused is an error, unless the user chose the CPU or a device count."""
    gpus, local = _allocated_gpus(), jax.local_devices()
    if not gpus or jax.config.values["jax_platforms"] == "cpu":
        return
    if local[0].platform == "cpu":
        raise UserError(
            f"This job has {gpus} GPU(s), but JAX sees only the CPU. "
            'Install the GPU build with `pip install ".[cuda]"`, or set JAX_PLATFORMS=cpu to use the CPU.'
        )
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
    if asked is None and nodes > jax.process_count():
        raise UserError(
            f"This job has {nodes} nodes, but not all would be used. Run it with srun and --hosts slurm."
        )
    tasks = max(1, jax.process_count() // nodes)
    if asked is None and len(local) * tasks < gpus:
        raise UserError(
            f"This node has {gpus} GPUs, but its tasks use {len(local) * tasks}. Run one task a node or a GPU."
        )


def is_writer() -> bool:
    """One process writes the run folder."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The maximum over all processes. It returns once all have called it."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def wait_for_all() -> None:
    largest(0)
