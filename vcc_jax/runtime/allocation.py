"""The GPUs and nodes that a job was given: which are this process's, and whether any would stay idle."""

import os
import re

import jax

from vcc_jax.errors import UserError


def _count(variable: str) -> int:
    """A number that Slurm sets, or 0. A GPU's type may come before it, as in h100:2."""
    text = os.environ.get(variable, "").rpartition(":")[2]
    return int(text) if text.isdecimal() else 0


def _visible_gpus() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return len([name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")])
    return _count("SLURM_GPUS_ON_NODE")


def _tasks_on_node() -> int:
    """Slurm writes 2(x3),1 for three nodes with two tasks each and a fourth with one."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][_count("SLURM_NODEID")]


def gpus_of_task() -> range | None:
    """This Slurm task's GPUs, among those that it sees. None leaves the choice to JAX.

    JAX takes the one GPU whose number is the task's, even if Slurm hides it from the task or there are more.
    """
    visible, tasks = _visible_gpus(), _tasks_on_node()
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    sees_only_its_own = visible == _count("SLURM_GPUS_PER_TASK") or visible < _count("SLURM_GPUS_ON_NODE")
    if sees_only_its_own or visible < tasks:
        return range(visible)
    share, task = visible // tasks, _count("SLURM_LOCALID")
    return range(task * share, (task + 1) * share)


def _expects_gpus() -> bool:
    return bool(_visible_gpus()) and jax.config.values["jax_platforms"] != "cpu"


def refuse_idle_gpus(asked: int | None) -> None:
    """This node's GPUs must all be used, unless the user chose the CPU or a device count."""
    if not _expects_gpus():
        return
    gpus, local = _visible_gpus(), jax.local_devices()
    if local[0].platform == "cpu":
        raise UserError(
            f"This job has {gpus} GPU(s), but JAX sees only the CPU. Install the GPU build with "
            '`pip install ".[cuda]"`, or ".[cuda12]" for a V100, an older card or a driver before 580. '
            "To use the CPU, set JAX_PLATFORMS=cpu."
        )
    # Only Slurm says how many processes share this node.
    is_known = jax.process_count() == 1 or "SLURM_STEP_TASKS_PER_NODE" in os.environ
    used = len(local) * (_tasks_on_node() if jax.process_count() > 1 else 1)
    if asked is None and is_known and used < gpus:
        raise UserError(f"This node has {gpus} GPUs, but its tasks use {used}. Run one task a node or a GPU.")


def refuse_idle_nodes(asked: int | None) -> None:
    """For the work that several hosts can share. All other work uses the node on which it is started."""
    nodes = _count("SLURM_JOB_NUM_NODES")
    processes = jax.process_count() if jax.distributed.is_initialized() else 1
    if asked is None and nodes > processes and _expects_gpus():
        raise UserError(
            f"This job has {nodes} nodes, but not all would be used. Run it with srun and --hosts slurm, "
            "or pass --devices N to use this node only."
        )
