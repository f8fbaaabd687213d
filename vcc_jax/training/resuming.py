"""Whether a launch continues the run that is in its folder, and on which plan."""

import dataclasses

from vcc_jax.errors import UserError
from vcc_jax.resolution.loading import load_config
from vcc_jax.runs.record import Extension
from vcc_jax.runs.run import Run
from vcc_jax.training.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    """A plan, and where a launch takes it up."""

    plan: Schedule
    saved_step: int
    extensions: tuple[Extension, ...] = ()  # Each change of the run's length, up to this launch.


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


def is_finished(run: Run, course: ResumePoint) -> bool:
    """Refuses a length that the run cannot reach from where it is."""
    steps, saved_step = course.plan.steps, course.saved_step
    fewest = max(saved_step, run.record.first_steps)
    if steps < fewest:
        raise UserError(
            f"{run} was planned for {fewest} steps, and cannot be cut to {steps} (train.steps, train.epochs). "
            "Choose another --out."
        )
    steps = run.early_stop() or steps
    if saved_step or not _has_lost_its_checkpoint(run):
        return saved_step == steps
    if _last_logged_step(run) == steps and any(run.best.glob("*")):
        return True
    cause = "its latest checkpoint was pruned" if run.record.pruned else f"{run.latest} is missing"
    raise UserError(
        f"{run} cannot train further: {cause}. Choose another --out; pretrained={run} starts there from this "
        "run's best weights."
    )


def continued(run: Run, course: ResumePoint) -> ResumePoint:
    """Fits the course that a new run would take to the steps that this run has already taken."""
    record, straight, saved_step = run.record, course.plan, course.saved_step
    plan = dataclasses.replace(straight, first_steps=record.first_steps)
    if plan.steps == record.steps:
        return ResumePoint(plan, saved_step, record.extensions)
    old = dataclasses.replace(plan, config=load_config(plan.config, {"train.steps": record.steps}))
    if saved_step < old.stages()[0].stop:
        plan = straight  # No stage has ended, so all can take their share of the new length.
    if not saved_step:
        return ResumePoint(plan, saved_step)
    is_as_if_straight = old.takes_same_steps(straight, saved_step) and plan.stages() == straight.stages()
    extension = Extension(saved_step, record.steps, plan.steps, changed_schedule=not is_as_if_straight)
    return ResumePoint(plan, saved_step, (*record.extensions, extension))
