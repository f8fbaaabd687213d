"""Recognises the cases that a run has seen, in any folder.

A picture is proof. An id is proof only where something shows that the folder names its cases as the run's
data did, because unrelated data sets reuse ids such as "1" or "case0001".
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from vcc_jax.cases.case import Case
from vcc_jax.cases.splits import related_groups
from vcc_jax.imaging.copies import find_copies
from vcc_jax.runs.seen import Seen, Source, Trace

Name: TypeAlias = Literal["id", "patient"]
Matches: TypeAlias = dict[Case, Trace]

_NAMES: tuple[Name, ...] = ("id", "patient")
_UNIQUE_DIGITS = 8  # An id with so many, such as a DICOM UID, does not recur by chance.
_COMPARED = 200  # Pictures, on each side, whose likeness is measured.
_ALIKE = 0.85  # The mean share of other pictures that are less like a case than its namesake.
_STANDARD_ERRORS = 3.5  # By which that share must also exceed chance.


@dataclasses.dataclass(frozen=True)
class Recognition:
    splits: list[str]  # Of each case: the role that it had for the run, or else the folder's.
    doubtful: list[Case]  # Test cases that have a seen case's id or patient id, with nothing else to go on.


def recognise(seen: Seen, cases: Sequence[Case], unrelated: bool = False) -> Recognition:
    """With `unrelated`, the user vouches that an equal id alone means nothing."""
    roles: dict[Case, str] = {}
    doubtful: set[Case] = set()
    for source in seen.sources:
        matches, unsettled = _match(source, cases, unrelated)
        roles = {case: trace.split for case, trace in matches.items()} | roles
        doubtful |= unsettled
    for group in related_groups(cases):  # The folder may know of patients and copies that the run did not.
        if known := [roles[case] for case in group if case in roles]:
            roles.update({case: known[0] for case in group if case not in roles})
    splits = [roles.get(case, case.split) for case in cases]
    tested = [case for case, split in zip(cases, splits, strict=True) if split == "test"]
    return Recognition(splits, [case for case in tested if case in doubtful])


def _match(source: Source, cases: Sequence[Case], unrelated: bool) -> tuple[Matches, set[Case]]:
    """The cases that were trained or validated on, and those of which that cannot be known."""
    used = [trace for trace in source.traces if trace.split != "test"]
    copies = _by_picture(used, cases)
    held_out = _by_picture([trace for trace in source.traces if trace.split == "test"], cases)
    # Pictures of the run's test cases are known not to be seen ones, whatever they are now called.
    strangers = cases if copies else [case for case in cases if case not in held_out]
    namesakes = {name: _by_name(source, used, strangers, name) for name in _NAMES}

    is_proof: dict[Name, bool | None]  # Whether an equal name means the same case or patient.
    if copies or held_out:
        is_proof = {name: _copies_keep(source, copies, name) for name in namesakes}
    else:
        is_proof = _without_shared_pictures(source, namesakes["id"])
    matches, unsettled = dict(copies), set()
    for name, found in namesakes.items():
        for case, trace in found.items():
            if is_proof[name] or (not unrelated and _is_unique(getattr(case, name))):
                matches.setdefault(case, trace)
            elif is_proof[name] is None and not unrelated:
                unsettled.add(case)
    return matches, unsettled


def _by_picture(traces: Sequence[Trace], cases: Sequence[Case]) -> Matches:
    identical = {trace.pixels: trace for trace in traces}
    found = {case: identical[case.pixels] for case in cases if case.pixels in identical}
    others = [case for case in cases if case not in found]
    places = find_copies([case.signature for case in others], [trace.signature for trace in traces])
    for case, place in zip(others, places, strict=True):
        if place is not None:
            found[case] = traces[place]
    return found


def _by_name(source: Source, traces: Sequence[Trace], cases: Sequence[Case], name: Name) -> Matches:
    known = {getattr(trace, name): trace for trace in traces if getattr(trace, name)}
    hashes = {case: source.hashed(getattr(case, name)) for case in cases}
    return {case: known[hashed] for case, hashed in hashes.items() if hashed in known}


def _agreements(source: Source, matches: Matches, name: Name) -> list[bool]:
    """For each match where both sides have that name, whether it is the same."""
    pairs = ((source.hashed(getattr(case, name)), getattr(trace, name)) for case, trace in matches.items())
    return [ours == theirs for ours, theirs in pairs if ours and theirs]


def _copies_keep(source: Source, copies: Matches, name: Name) -> bool:
    """Whether the folder names things as the run's data did. It does, unless most copies were renamed."""
    agreements = _agreements(source, copies, name)
    return 2 * sum(agreements) >= len(agreements)


def _without_shared_pictures(source: Source, by_id: Matches) -> dict[Name, bool | None]:
    """Whether an equal id means the same case, and an equal patient id the same patient. None if unknown."""
    comparable = {case: trace for case, trace in by_id.items() if case.signature and trace.signature}
    if not comparable:
        return {"id": None, "patient": None}
    if _resemble(source, comparable):
        return {"id": True, "patient": True}
    if source.hash_of_labels(by_id) == source.labels:  # The run's own table, perhaps with altered pictures.
        return {"id": None, "patient": None}
    # Other pictures under the same ids: they were numbered anew, and so were patients that follow the numbers.
    agreements = _agreements(source, comparable, "patient")
    return {"id": False, "patient": False if 2 * sum(agreements) > len(agreements) else None}


def _resemble(source: Source, namesakes: Matches) -> bool:
    """Whether cases look more like their namesakes than like other cases, as retouched ones do."""
    others = [trace.signature for trace in source.traces if trace.signature][:_COMPARED]
    shares = []
    for case, trace in list(namesakes.items())[:_COMPARED]:
        own = _distance(case.signature, trace.signature)
        distances = np.array([_distance(case.signature, other) for other in others])
        shares.append(np.mean(distances > own) + np.mean(distances == own) / 2)
    by_chance = 0.5 + _STANDARD_ERRORS / np.sqrt(12 * len(shares))  # Then each share is uniform in 0..1.
    return bool(np.mean(shares) > max(_ALIKE, by_chance))


def _distance(first: str, second: str) -> int:
    return (int(first, 16) ^ int(second, 16)).bit_count()


def _is_unique(name: str) -> bool:
    return sum(len(digits.lstrip("0")) for digits in re.findall(r"\d+", name)) >= _UNIQUE_DIGITS
