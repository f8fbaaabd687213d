"""When things happen in a run: its stages, and the numbers that change from step to step."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from ml_collections import ConfigDict

from vcc_jax.errors import UserError, choose

# Where cosine and linear schedules end, as a share of the rate.
FINAL_RATE = 0.01

# From the share of a stage that has run to a factor on a term's weight.
WEIGHT_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "ramp_up": lambda progress: progress,
    "ramp_down": lambda progress: 1 - progress,
    "second_half": lambda progress: float(progress >= 0.5),
}


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    start: int  # Steps done before it.
    stop: int
    terms: tuple[str, ...]
    freeze: tuple[str, ...]
    model: dict[str, Any]

    @property
    def length(self) -> int:
        return self.stop - self.start


def total_steps(config: ConfigDict, cases: int) -> int:
    return config.train.steps or math.ceil(config.train.epochs * cases / config.train.batch_size)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The stages start where they would in a run of `first_steps`. Further steps lengthen the last stage."""

    config: ConfigDict
    cases: int
    first_steps: int

    @property
    def steps(self) -> int:
        return total_steps(self.config, self.cases)

    @property
    def steps_per_epoch(self) -> float:
        return self.cases / self.config.train.batch_size

    def stages(self) -> list[Stage]:
        """In the order of their names."""
        only = {"train": {"share": 1, "terms": tuple(self.config.loss), "freeze": (), "model": {}}}
        entries = dict(sorted((self.config.stages.to_dict() or only).items()))
        whole, done, stages = sum(entry["share"] for entry in entries.values()), 0.0, []
        for name, entry in entries.items():
            start, done = round(self.first_steps * done / whole), done + entry["share"]
            stop = round(self.first_steps * done / whole)
            if stop == start:
                raise UserError(f"Stage {name} would have no steps. Raise train.steps or train.epochs.")
            terms = tuple(term for term in entry["terms"] if term in self.config.loss)
            # A term that no stage names, such as one that the user added, runs in every stage.
            terms += tuple(t for t in self.config.loss if not any(t in e["terms"] for e in entries.values()))
            freeze = (*self.config.train.freeze, *entry["freeze"])
            stages.append(Stage(name, start, stop, terms, freeze, entry["model"]))
        return [*stages[:-1], dataclasses.replace(stages[-1], stop=self.steps)]

    def takes_same_steps(self, other: "Plan", steps: int) -> bool:
        """Whether both plans give the first `steps` steps the same rates and weights."""

        def schedule(plan: Plan) -> Iterator[object]:
            for stage in plan.stages():
                for step in range(stage.start, min(stage.stop, steps)):
                    numbers = plan.numbers(stage, step)
                    yield stage.name, numbers["optimizer"], numbers["weights"]

        return all(ours == theirs for ours, theirs in zip(schedule(self), schedule(other), strict=True))

    def validates_at(self, step: int) -> bool:
        """By default, at the step that ends each epoch."""
        every = self.config.train.validate_every or max(1, self.steps_per_epoch)
        return step == self.steps or math.floor(step / every + 1e-9) > math.floor((step - 1) / every + 1e-9)

    def learning_rate(self, stage: Stage, done: int) -> float:
        """After `done` steps of the stage."""
        train = self.config.train
        warmup = round(train.warmup_share * stage.length)
        progress = min(1, max(0, done - warmup) / max(1, stage.length - warmup))
        factors = {
            "constant": 1.0,
            "cosine": FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2,
            "linear": FINAL_RATE + (1 - FINAL_RATE) * (1 - progress),
            "step": train.decay_factor ** math.floor(done / self.steps_per_epoch / train.decay_epochs + 1e-9),
        }
        warming = min(1, (done + 1) / max(1, warmup))
        return train.learning_rate * warming * choose(factors, train.schedule, "train.schedule")

    def numbers(self, stage: Stage, step: int) -> dict[str, Any]:
        """The compiled step's numeric arguments, after `step` steps of the run."""
        train, done = self.config.train, step - stage.start
        progress = min(1.0, done / stage.length)
        optimizer = {"learning_rate": self.learning_rate(stage, done), "momentum": train.momentum}
        optimizer |= {name: train[name] for name in ("weight_decay", "clip_norm") if train[name]}
        weights = {}
        for name in stage.terms:
            entry = self.config.loss[name]
            schedule = entry.schedule
            if not callable(schedule):
                schedule = choose(WEIGHT_SCHEDULES, schedule, f"loss.{name}.schedule")
            weights[name] = float(entry.weight * schedule(progress))
        return {
            "optimizer": {name: float(value) for name, value in optimizer.items()},
            "weights": weights,
            "progress": progress,
        }
