"""`data.simulate_gaze`: every case gets gaze that is simulated from its mask, in place of any reader's."""

from collections.abc import Sequence
from dataclasses import replace

from vcc_jax.cases.case import Case
from vcc_jax.cases.problems import Problems
from vcc_jax.cases.shortcuts import draws_of, has_finding
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.simulation import simulate_reading
from vcc_jax.parallel import map_with_progress
from vcc_jax.tasks.task import Task


def _simulated(case: Case) -> Case:
    fixations = simulate_reading(case.read_mask(), draws_of(case, "gaze"))
    return replace(case, fixations=fixations, gaze_map=None, has_gaze=True)


def with_simulated_gaze(
    cases: Sequence[Case], task: Task, problems: Problems, for_training: bool
) -> list[Case]:
    if for_training and cases and all(case.mask is None for case in cases):
        raise UserError("data.simulate_gaze makes gaze from masks, but no case has a mask.")
    if unmarked := [case.id for case in cases if case.mask is None and has_finding(task, case.label)]:
        problems.warnings.append(
            f"The simulated gaze misses the finding of cases that have no mask ({len(unmarked):,}): "
            f"{some(unmarked, 3)}."
        )
    return list(map_with_progress(_simulated, cases, "Simulating gaze"))
