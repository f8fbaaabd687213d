"""Whether a launch continues the run that is in its folder, and on which plan."""

import dataclasses

from ml_collections import ConfigDict

from vcc_jax.configuration.keys import to_config
from vcc_jax.errors import UserError
from vcc_jax.runs.record import Extension
from vcc_jax.runs.run import Run
from vcc_jax.runtime.run_files import refuse_foreign_files  # noqa: F401
from vcc_jax.training.plan import Plan, total_steps


def refuse_changes(run: Run, changes: list[str]) -> None:
    if changes:
        raise UserError(f"{run.path} holds another run: {'; '.join(changes)}. Choose another --out.")


def _last_logged_step(run: Run) -> int:
    return max((line["step"] for line in run.metrics()), default=0)


def _has_lost_its_checkpoint(run: Run) -> bool:
    """For a run without a latest checkpoint: whether it had one. If not, its few steps are simply repeated."""
    record, logged = run.record, _last_logged_step(run)
    if record.format_version > 1:
        return record.checkpointed or record.pruned
    return record.pruned or logged > record.config["train"]["checkpoint_every"] or logged >= record.steps


def is_finished(run: Run, steps: int, saved_step: int) -> bool:
    """Refuses a length that the run cannot reach from where it is."""
    if steps < (fewest := max(saved_step, run.record.first_steps)):
        raise UserError(
            f"{run} was planned for {fewest} steps, and cannot be cut to {steps} (train.steps, train.epochs). "
            "Choose another --out."
        )
    if saved_step or not _has_lost_its_checkpoint(run):
        return saved_step == steps
    if _last_logged_step(run) == steps and any(run.best.glob("*")):
        return True
    cause = "its latest checkpoint was pruned" if run.record.pruned else f"{run.latest} is missing"
    raise UserError(
        f"{run} cannot train further: {cause}. Choose another --out; pretrained={run} starts there from this "
        "run's best weights."
    )


def continued_plan(
    run: Run, config: ConfigDict, cases: int, saved_step: int
) -> tuple[Plan, tuple[Extension, ...]]:
    """The plan for the remaining steps, and the run's extensions so far, including this one."""
    record, steps = run.record, total_steps(config, cases)
    plan = Plan(config, cases, record.first_steps)
    if steps == record.steps:
        return plan, record.extensions
    old_config = to_config(config)
    old_config.train.steps = record.steps
    old, straight = Plan(old_config, cases, record.first_steps), dataclasses.replace(plan, first_steps=steps)
    if (
        saved_step < old.stages()[0].stop
    ):  # No stage has ended, so all can take their share of the new length.
        plan = straight
    if not saved_step:
        return plan, ()
    is_as_if_straight = old.takes_same_steps(straight, saved_step) and plan.stages() == straight.stages()
    return plan, (*record.extensions, Extension(saved_step, record.steps, steps, not is_as_if_straight))
