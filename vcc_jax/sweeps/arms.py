"""An arm is one of a study's methods under one of its conditions. A sweep treats each arm as a method."""

import dataclasses
from collections.abc import Collection, Mapping

from vcc_jax.errors import UserError, choose
from vcc_jax.evaluation.comparison.results import Comparison
from vcc_jax.sweeps.study import Obstacle, Study, Variant


@dataclasses.dataclass(frozen=True)
class Arm:
    method: str
    condition: str | None  # None in a study without conditions.
    variant: Variant  # With the condition's overrides.


def arm_name(method: str, condition: str) -> str:
    return f"{method} ({condition})"


def variant_of(study: Study, method: str) -> Variant:
    entry = study.methods[method]
    return entry if isinstance(entry, Variant) else Variant(entry)


def arms_of(study: Study) -> dict[str, Arm]:
    variants = {method: variant_of(study, method) for method in study.methods}
    if not study.conditions:
        return {method: Arm(method, None, variant) for method, variant in variants.items()}
    arms = {}
    for name, condition in study.conditions.items():
        for method, variant in variants.items():
            changed = dataclasses.replace(variant, overrides={**variant.overrides, **condition.overrides})
            arms[arm_name(method, name)] = Arm(method, name, changed)
    return arms


def choose_arms(study: Study, only: Collection[str], skip: Collection[str]) -> dict[str, Arm]:
    """`only` and `skip` name methods, conditions or arms. Of `only`, the conditions narrow down the rest."""
    arms = arms_of(study)
    for name in (*only, *skip):
        choose({**study.methods, **study.conditions, **arms}, name, "method")
    conditions = {name for name in only if name in study.conditions}
    methods = set(only) - conditions
    chosen = {
        name: arm
        for name, arm in arms.items()
        if not methods or {name, arm.method} & methods
        if not conditions or arm.condition in conditions
        if {name, arm.method, arm.condition}.isdisjoint(skip)
    }
    if not chosen:
        raise UserError("--skip leaves no method, or the data allows none of those that are left.")
    return chosen


def obstacles(study: Study, arms: Mapping[str, Arm]) -> dict[str, Obstacle]:
    """The `unless` of each of these arms' methods and conditions that has one."""
    found = {arm.method: arm.variant.unless for arm in arms.values()}
    found |= {arm.condition: study.conditions[arm.condition].unless for arm in arms.values() if arm.condition}
    return {name: obstacle for name, obstacle in found.items() if obstacle}


def side_by_side(conditions: Mapping[str, Comparison]) -> Comparison:
    """Every arm's scores in one comparison. It has no pairs, since those stay within a condition."""
    first, *_ = conditions.values()
    joined: Comparison = {**first, "methods": [], "runs": [], "pairs": [], "notes": []}
    for name, own in conditions.items():
        joined["methods"] += [row | {"name": arm_name(row["name"], name)} for row in own["methods"]]
        joined["runs"] += [row | {"method": arm_name(row["method"], name)} for row in own["runs"]]
    if not all(first["metric"] in row["metrics"] for row in joined["methods"]):
        joined["metric"] = "auc"  # Every task has it.
    return joined
