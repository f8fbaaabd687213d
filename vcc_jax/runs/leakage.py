"""splits.json: the cases that a run and its ancestors have seen, and recognising them in any folder.

A picture is proof. An id is proof only where something shows that the folder names its cases as the run's
data did, because unrelated data sets reuse ids such as "1" or "case0001".
"""

import dataclasses
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self, TypeAlias

import numpy as np

from vcc_jax.cases.case import Case
from vcc_jax.cases.patients import patient_key
from vcc_jax.cases.splits import related_groups
from vcc_jax.errors import UserError
from vcc_jax.hashing import json_digest
from vcc_jax.imaging.copies import find_copies
from vcc_jax.runs import legacy
from vcc_jax.runs.formats import Stored, check_version, read_stored, reading, write_stored
from vcc_jax.runs.run import Run

log = logging.getLogger(__name__)

_ADVICE = (
    "Without it, training cases cannot be told from test cases. "
    "Restore it from a copy, or repeat the run's `vcc train` command, which writes it again."
)

Name: TypeAlias = Literal["id", "patient"]
Matches: TypeAlias = dict[Case, "CaseDigest"]

_NAMES: tuple[Name, ...] = ("id", "patient")
_UNIQUE_DIGITS = 8  # An id with so many, such as a DICOM UID, does not recur by chance.
_COMPARED = 200  # Pictures, on each side, whose likeness is measured.
_ALIKE = 0.85  # The mean share of other pictures that are less like a case than its namesake.
_STANDARD_ERRORS = 3.5  # The margin by which that share must also exceed chance.


def _digest(value: object) -> str:
    return json_digest(value, sort_keys=False)[:16]


def _new_salt() -> str:
    return secrets.token_hex(16)


@dataclasses.dataclass(frozen=True)
class CaseDigest:
    """The hashes that a run keeps of a case. A test case keeps no name, because its diagnosis is in predictions.csv."""

    split: str
    pixels: str
    signature: str = ""  # Format 1 has none.
    id: str | None = None  # This and the patient are salted hashes.
    patient: str | None = None


@dataclasses.dataclass(frozen=True)
class SeenDataset:
    """The cases of one run's data set."""

    salt: str
    traces: tuple[CaseDigest, ...] = ()  # splits.json stores these fields under their names.
    labels: str | None = None  # The `hash_of_labels` of the cases that were seen. Format 1 has none.

    def hashed(self, name: str | None) -> str | None:
        """The salted hash of a case's or a patient's id, however it is spelled."""
        if not name:
            return None
        return hashlib.blake2b(patient_key(name).encode(), key=self.salt.encode(), digest_size=12).hexdigest()

    def digest_of(self, case: Case) -> CaseDigest:
        if case.split == "test":
            return CaseDigest(case.split, case.pixels, case.signature)
        return CaseDigest(
            case.split, case.pixels, case.signature, self.hashed(case.id), self.hashed(case.patient)
        )

    def hash_of_labels(self, cases: Iterable[Case]) -> str:
        """One hash for all cases together, so that it tells no case's label."""
        return _digest(sorted((self.hashed(case.id), case.label) for case in cases))

    def images(self, *splits: str) -> set[str]:
        return {digest.pixels for digest in self.traces if digest.split in splits}

    def covers(self, other: "SeenDataset") -> bool:
        return other.images("train", "validation") <= self.images("train", "validation")

    @classmethod
    def of(cls, cases: Sequence[Case], salt: str) -> Self:
        salted = cls(salt)
        # In the order of the ids, the digests would hint at the ids.
        digests = sorted(map(salted.digest_of, cases), key=lambda digest: digest.pixels)
        return cls(
            salt, tuple(digests), salted.hash_of_labels(case for case in cases if case.split != "test")
        )

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        return cls(stored["salt"], tuple(CaseDigest(**row) for row in stored["traces"]), stored["labels"])


@dataclasses.dataclass(frozen=True)
class Seen:
    sources: tuple[SeenDataset, ...] = ()  # The run's own comes first. Imported weights have none.
    is_complete: bool = True  # False if it started from a run whose cases are unknown.

    @property
    def has_format_1_source(self) -> bool:
        return any(dataset.labels is None for dataset in self.sources)


def read_seen(run: Run) -> Seen:
    """The cases that a run has seen. A trained run whose splits.json is missing or damaged is refused."""
    if run.record.data is None:
        return Seen()
    if not run.splits_file.is_file():
        raise UserError(f"{run.splits_file} is missing. {_ADVICE}")
    with reading(run.splits_file, _ADVICE):
        stored = json.loads(run.splits_file.read_bytes())
        if not isinstance(stored, list):
            return _from_stored(stored, run.splits_file)
        salted = SeenDataset(_new_salt())
        digests = tuple(CaseDigest(**row) for row in legacy.upgrade_splits(stored, salted.hashed))
    inherited = _inherited_by(run)
    return Seen((SeenDataset(salted.salt, digests), *inherited.sources), inherited.is_complete)


def _checksum(seen: Stored) -> str:
    return _digest([seen["sources"], seen["is_complete"]])


def _from_stored(stored: Stored, path: Path) -> Seen:
    check_version(stored, path, "a run's list of cases")
    if stored["checksum"] != _checksum(stored):
        raise ValueError("its checksum does not match")
    return Seen(tuple(map(SeenDataset.from_stored, stored["sources"])), stored["is_complete"])


def _seen_by_parent(parent: Run) -> Seen:
    try:
        return read_seen(parent)
    except UserError as error:
        log.warning(f"Warning: what {parent} was trained on is unknown. {error}")
        return Seen(is_complete=False)


def _inherited_by(run: Run) -> Seen:
    """The cases that a run's parent has seen, for a run that has not recorded them, if the parent is still there."""
    start = next((weights for weights in run.record.pretrained if weights.step is not None), None)
    if start is None:
        return Seen()
    path = Path(read_stored(run.info_file, "a run's record")["pretrained"][0]["source"]).expanduser()
    for parent in (Run(path), Run(run.path.parent / path.name)):
        is_at_that_step = parent.saved_step("best") == start.step
        if is_at_that_step and parent.record.pretrained == start.earlier:
            return _seen_by_parent(parent)
    return Seen(is_complete=False)


def _seen_so_far(run: Run) -> Seen:
    if not run.has_started():
        return Seen()
    try:
        return read_seen(run)
    except UserError:  # It is about to be written again.
        return _inherited_by(run)


def record_seen(run: Run, cases: Sequence[Case], parent: Run | None = None) -> None:
    """Writes splits.json at a launch. `parent` is the run that a new run starts from.

    A resumed run forgets nothing. Call this before a config.json of format 1 is rewritten.
    """
    earlier = _seen_so_far(run) if parent is None else _seen_by_parent(parent)
    kept = earlier.sources
    is_resumed = parent is None and bool(kept)
    own = SeenDataset.of(cases, kept[0].salt if is_resumed else _new_salt())
    if is_resumed and own.covers(kept[0]):
        kept = kept[1:]
    stored = dataclasses.asdict(Seen((own, *kept), earlier.is_complete))
    write_stored(run.splits_file, stored | {"checksum": _checksum(stored)})


@dataclasses.dataclass(frozen=True)
class Recognition:
    splits: list[str]  # Each case's split for the run, or else its split in the folder.
    doubtful: list[Case]  # Test cases that have a seen case's id or patient id, with nothing else to go on.


def recognise(seen: Seen, cases: Sequence[Case], unrelated: bool = False) -> Recognition:
    """Each case's role for the run. With `unrelated`, the user vouches that an equal id alone means nothing."""
    roles: dict[Case, str] = {}
    doubtful: set[Case] = set()
    for dataset in seen.sources:
        matches, unsettled = _match(dataset, cases, unrelated)
        roles = {case: digest.split for case, digest in matches.items()} | roles
        doubtful |= unsettled
    for group in related_groups(cases):  # The folder may know of patients and copies that the run did not.
        if known := [roles[case] for case in group if case in roles]:
            roles.update({case: known[0] for case in group if case not in roles})
    splits = [roles.get(case, case.split) for case in cases]
    tested = [case for case, split in zip(cases, splits, strict=True) if split == "test"]
    return Recognition(splits, [case for case in tested if case in doubtful])


def _match(dataset: SeenDataset, cases: Sequence[Case], unrelated: bool) -> tuple[Matches, set[Case]]:
    """The cases that were trained or validated on, and those of which that cannot be known."""
    used = [digest for digest in dataset.traces if digest.split != "test"]
    copies = _by_picture(used, cases)
    held_out = _by_picture([digest for digest in dataset.traces if digest.split == "test"], cases)
    # Pictures of the run's test cases are known not to be seen ones, whatever they are now called.
    strangers = cases if copies else [case for case in cases if case not in held_out]
    namesakes = {name: _by_name(dataset, used, strangers, name) for name in _NAMES}

    is_proof: dict[Name, bool | None]  # Whether an equal name means the same case or patient.
    if copies or held_out:
        is_proof = {name: _copies_keep(dataset, copies, name) for name in namesakes}
    else:
        is_proof = _without_shared_pictures(dataset, namesakes["id"])
    matches, unsettled = dict(copies), set()
    for name, found in namesakes.items():
        for case, digest in found.items():
            if is_proof[name] or (not unrelated and _is_unique(getattr(case, name))):
                matches.setdefault(case, digest)
            elif is_proof[name] is None and not unrelated:
                unsettled.add(case)
    return matches, unsettled


def _by_picture(digests: Sequence[CaseDigest], cases: Sequence[Case]) -> Matches:
    identical = {digest.pixels: digest for digest in digests}
    found = {case: identical[case.pixels] for case in cases if case.pixels in identical}
    others = [case for case in cases if case not in found]
    places = find_copies([case.signature for case in others], [digest.signature for digest in digests])
    for case, place in zip(others, places, strict=True):
        if place is not None:
            found[case] = digests[place]
    return found


def _by_name(
    dataset: SeenDataset, digests: Sequence[CaseDigest], cases: Sequence[Case], name: Name
) -> Matches:
    known = {getattr(digest, name): digest for digest in digests if getattr(digest, name)}
    hashes = {case: dataset.hashed(getattr(case, name)) for case in cases}
    return {case: known[hashed] for case, hashed in hashes.items() if hashed in known}


def _agreements(dataset: SeenDataset, matches: Matches, name: Name) -> list[bool]:
    """For each match where both sides have that name, whether it is the same."""
    pairs = ((dataset.hashed(getattr(case, name)), getattr(digest, name)) for case, digest in matches.items())
    return [ours == theirs for ours, theirs in pairs if ours and theirs]


def _copies_keep(dataset: SeenDataset, copies: Matches, name: Name) -> bool:
    """Whether the folder names things as the run's data did. It does, unless most copies were renamed."""
    agreements = _agreements(dataset, copies, name)
    return 2 * sum(agreements) >= len(agreements)


def _without_shared_pictures(dataset: SeenDataset, by_id: Matches) -> dict[Name, bool | None]:
    """Whether an equal id means the same case, and an equal patient id the same patient. None if unknown."""
    comparable = {case: digest for case, digest in by_id.items() if case.signature and digest.signature}
    if not comparable:
        return {"id": None, "patient": None}
    if _resemble(dataset, comparable):
        return {"id": True, "patient": True}
    if dataset.hash_of_labels(by_id) == dataset.labels:  # The run's own table, perhaps with altered pictures.
        return {"id": None, "patient": None}
    # Other pictures under the same ids: they were numbered anew, and so were patients that follow the numbers.
    agreements = _agreements(dataset, comparable, "patient")
    return {"id": False, "patient": False if 2 * sum(agreements) > len(agreements) else None}


def _resemble(dataset: SeenDataset, namesakes: Matches) -> bool:
    """Whether cases look more like their namesakes than like other cases, as retouched ones do."""
    others = [digest.signature for digest in dataset.traces if digest.signature][:_COMPARED]
    shares = []
    for case, digest in list(namesakes.items())[:_COMPARED]:
        own = _distance(case.signature, digest.signature)
        distances = np.array([_distance(case.signature, other) for other in others])
        shares.append(np.mean(distances > own) + np.mean(distances == own) / 2)
    by_chance = 0.5 + _STANDARD_ERRORS / np.sqrt(12 * len(shares))  # Then each share is uniform in 0..1.
    return bool(np.mean(shares) > max(_ALIKE, by_chance))


def _distance(first: str, second: str) -> int:
    return (int(first, 16) ^ int(second, 16)).bit_count()


def _is_unique(name: str) -> bool:
    return sum(len(digits.lstrip("0")) for digits in re.findall(r"\d+", name)) >= _UNIQUE_DIGITS
