"""Makes the splits that a folder lacks, and keeps those that it has from leaking into each other."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from vcc_jax.cases.case import SPLITS, Case
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.data_settings import Settings
from vcc_jax.errors import UserError


def _ties(case: Case) -> list[tuple[str, str]]:
    return [("picture", case.picture), *([("patient", case.patient)] if case.patient else [])]


def likeness(copies: Sequence[Case]) -> str:
    """What copies of one picture have in common, for a message."""
    return "identical pixels" if len({case.pixels for case in copies}) == 1 else "near-identical pictures"


def find_leaks(cases: Sequence[Case]) -> dict[str, str]:
    """The ids to leave out, each with the reason: a later split has the same picture or patient."""
    latest: dict[tuple[str, str], Case] = {}
    for case in sorted((case for case in cases if case.split), key=lambda case: SPLITS.index(case.split)):
        latest.update(dict.fromkeys(_ties(case), case))
    leaks = {}
    for case in cases:
        for tie in _ties(case)[::-1] if case.split else ():
            if (other := latest[tie]).split != case.split:
                shared = likeness([case, other]) if tie[0] == "picture" else f"the same patient, {tie[1]}"
                leaks[case.id] = f"{case.id} ({case.split}) and {other.id} ({other.split}) have {shared}"
    return leaks


def related_groups(cases: Sequence[Case]) -> list[list[Case]]:
    """Cases joined, directly or through others, by a patient or by copies of a picture."""
    parents = list(range(len(cases)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[tuple[str, str], int] = {}
    for index, case in enumerate(cases):
        for tie in _ties(case):
            parents[root(index)] = root(first.setdefault(tie, index))
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[root(index)].append(case)
    return list(groups.values())


def _by_label(groups: Sequence[list[Case]]) -> dict[int, list[list[Case]]]:
    """A group with several labels counts under its rarest."""
    counts = Counter(case.label for group in groups for case in group)
    by_label = defaultdict(list)
    for group in groups:
        by_label[min((counts[case.label], case.label) for case in group)[1]].append(group)
    return by_label


def _lot(group: list[Case], seed: str) -> bytes:
    return hashlib.sha256(ascii((seed, min(case.id for case in group))).encode()).digest()


def _strata(groups: Sequence[list[Case]], seed: str, gazed: Collection[str]) -> list[list[list[Case]]]:
    """The groups with gaze and those without, each shuffled."""
    shuffled = sorted(groups, key=lambda group: _lot(group, seed))
    return [
        [group for group in shuffled if any(case.id in gazed for case in group) == with_gaze]
        for with_gaze in (True, False)
    ]


def _deal(
    groups: Sequence[list[Case]], folds: int, seed: str, gazed: Collection[str]
) -> list[list[list[Case]]]:
    """Every group in one fold, stratified by label and by having gaze."""
    if len(groups) < folds:
        raise UserError(f"data.folds is {folds}, but only {len(groups)} patients are outside the test split.")
    dealt: list[list[list[Case]]] = [[] for _ in range(folds)]
    sizes = [0] * folds
    for _, own in sorted(_by_label(groups).items()):
        of_label = [0] * folds
        for stratum in _strata(own, seed, gazed):
            for group in sorted(stratum, key=len, reverse=True):  # Small groups then even out the large.
                _, _, fold = min(zip(of_label, sizes, range(folds), strict=True))
                dealt[fold].append(group)
                of_label[fold] += len(group)
                sizes[fold] += len(group)
    return dealt


def _set_aside(
    groups: Sequence[list[Case]], share: float, seed: str, gazed: Collection[str], kept: int = 1
) -> list[list[Case]]:
    """About `share` of the cases, in whole groups, stratified by label and gaze. Each class keeps `kept` groups."""
    chosen = []
    for own in _by_label(groups).values():
        picked, wanted, taken = [], 0.0, 0
        for stratum in _strata(own, seed, gazed):
            wanted += share * sum(map(len, stratum))
            for group in stratum:
                if taken + len(group) / 2 <= wanted:
                    picked.append(group)
                    taken += len(group)
        if share and not picked:
            picked = [min(own, key=lambda group: (len(group), _lot(group, seed)))]
        chosen += picked[: max(0, len(own) - kept)]
    return chosen


def assign_splits(
    cases: Sequence[Case],
    settings: Settings,
    problems: Problems,
    *,
    make: bool,
    gazed: Collection[str],
) -> list[Case]:
    """The cases to use, each in a split. They come with the folder's split, or with an empty one."""
    if make and settings.folds:  # The folds are cut from all that is not test.
        cases = [replace(case, split="train") if case.split == "validation" else case for case in cases]
    leaks = find_leaks(cases)
    cases = [case for case in cases if case.id not in leaks]
    problems.warnings += [f"{reason}: {name} is left out." for name, reason in leaks.items()]

    groups = related_groups(cases)
    split_of = {}

    def place(chosen: Sequence[list[Case]], split: str) -> None:
        split_of.update({case.id: split for group in chosen for case in group})

    free = []
    for group in groups:
        if given := [case.split for case in group if case.split]:
            # An unassigned case can tie two splits together; it follows the later one.
            split_of.update({case.id: case.split or max(given, key=SPLITS.index) for case in group})
        else:
            free.append(group)
    has_test = "test" in split_of.values()
    place(free, "train" if make else "test")
    if make and free and has_test:
        problems.notes.append(f"Cases without a split join train ({sum(map(len, free)):,}).")
    elif make and free:
        # A group to train on and one to validate on come before a test case.
        place(_set_aside(free, settings.test_share, f"test {settings.split_seed}", gazed, kept=2), "test")
        problems.notes.append(f"The test split is made with data.split_seed={settings.split_seed}.")
    if make and "validation" not in split_of.values():
        train = [group for group in groups if all(split_of[case.id] == "train" for case in group)]
        seed = f"validation {settings.split_seed}"
        if settings.folds and settings.fold is not None:
            place(_deal(train, settings.folds, seed, gazed)[settings.fold], "validation")
        else:
            place(_set_aside(train, settings.validation_share, seed, gazed), "validation")

    cases = [replace(case, split=split_of[case.id]) for case in cases]
    leaks = find_leaks(cases)
    problems.warnings += [f"{reason}: {name} is left out." for name, reason in leaks.items()]
    return [case for case in cases if case.id not in leaks]
