"""splits.json: the cases that a run has seen, and those of the runs that it started from."""

import dataclasses
import hashlib
import json
import logging
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from vcc_jax.cases.case import SPLITS, Case
from vcc_jax.cases.patients import patient_key
from vcc_jax.errors import UserError
from vcc_jax.runs.checkpoint_notes import read_notes
from vcc_jax.runs.formats import Stored, check_version, read_stored, reading, write_stored
from vcc_jax.runs.run import Run

log = logging.getLogger(__name__)

_ADVICE = (
    "Without it, training cases cannot be told from test cases. "
    "Restore it from a copy, or repeat the run's `vcc train` command, which writes it again."
)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _new_salt() -> str:
    return secrets.token_hex(16)


@dataclasses.dataclass(frozen=True)
class Trace:
    """What is kept of a case. A test case keeps no name, because its diagnosis is in predictions.csv."""

    split: str
    pixels: str
    signature: str = ""  # Format 1 has none.
    id: str | None = None  # This and the patient are salted hashes.
    patient: str | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """The data set of one run."""

    salt: str
    traces: tuple[Trace, ...] = ()
    labels: str | None = None  # The `hash_of_labels` of the cases that were seen. Format 1 has none.

    def hashed(self, name: str | None) -> str | None:
        """Of a case's or a patient's id, however it is spelled."""
        if not name:
            return None
        return hashlib.blake2b(patient_key(name).encode(), key=self.salt.encode(), digest_size=12).hexdigest()

    def trace(self, split: str, pixels: str, signature: str, case_id: str, patient: str | None) -> Trace:
        if split == "test":
            return Trace(split, pixels, signature)
        return Trace(split, pixels, signature, self.hashed(case_id), self.hashed(patient))

    def hash_of_labels(self, cases: Iterable[Case]) -> str:
        """One hash for all cases together, so that it tells no case's label."""
        return _digest(sorted((self.hashed(case.id), case.label) for case in cases))

    def images(self, *splits: str) -> set[str]:
        return {trace.pixels for trace in self.traces if trace.split in splits}

    def covers(self, other: "Source") -> bool:
        return other.images("train", "validation") <= self.images("train", "validation")

    @classmethod
    def of(cls, cases: Sequence[Case], salt: str) -> Self:
        salted = cls(salt)
        traces = [
            salted.trace(case.split, case.pixels, case.signature, case.id, case.patient) for case in cases
        ]
        traces.sort(key=lambda trace: trace.pixels)  # In the order of the ids, they would hint at the ids.
        return cls(salt, tuple(traces), salted.hash_of_labels(case for case in cases if case.split != "test"))

    @classmethod
    def from_format_1(cls, rows: list[Stored]) -> Self:
        splits = {row["split"] for row in rows}
        if "train" not in splits or not splits <= set(SPLITS):
            raise ValueError("it has no training case, or an unknown split")
        salted = cls(_new_salt())
        traces = [salted.trace(row["split"], row["pixels"], "", row["id"], row["patient"]) for row in rows]
        return cls(salted.salt, tuple(sorted(traces, key=lambda trace: trace.pixels)))

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        return cls(stored["salt"], tuple(Trace(**trace) for trace in stored["traces"]), stored["labels"])


@dataclasses.dataclass(frozen=True)
class Seen:
    sources: tuple[Source, ...] = ()  # The run's own comes first. Imported weights have none.
    is_complete: bool = True  # False if it started from a run whose cases are unknown.

    @property
    def has_format_1_source(self) -> bool:
        return any(source.labels is None for source in self.sources)


def read_seen(run: Run) -> Seen:
    """Refuses a trained run whose splits.json is missing or damaged."""
    if run.record.data is None:
        return Seen()
    if not run.splits_file.is_file():
        raise UserError(f"{run.splits_file} is missing. {_ADVICE}")
    with reading(run.splits_file, _ADVICE):
        stored = json.loads(run.splits_file.read_bytes())
        if not isinstance(stored, list):
            return _from_stored(stored, run.splits_file)
        own = Source.from_format_1(stored)
    inherited = _inherited_by(run)
    return Seen((own, *inherited.sources), inherited.is_complete)


def _checksum(seen: Stored) -> str:
    return _digest([seen["sources"], seen["is_complete"]])


def _from_stored(stored: Stored, path: Path) -> Seen:
    check_version(stored, path, "a run's list of cases")
    if stored["checksum"] != _checksum(stored):
        raise ValueError("its checksum does not match")
    return Seen(tuple(map(Source.from_stored, stored["sources"])), stored["is_complete"])


def _seen_by_parent(parent: Run) -> Seen:
    try:
        return read_seen(parent)
    except UserError as error:
        log.warning(f"Warning: what {parent} was trained on is unknown. {error}")
        return Seen(is_complete=False)


def _inherited_by(run: Run) -> Seen:
    """For a run that has not recorded it: from the run that it started from, if that can still be found."""
    start = next((weights for weights in run.record.pretrained if weights.step is not None), None)
    if start is None:
        return Seen()
    path = Path(read_stored(run.info_file, "a run's record")["pretrained"][0]["source"]).expanduser()
    for parent in (Run(path), Run(run.path.parent / path.name)):
        is_at_that_step = (read_notes(parent.best) or {}).get("step") == start.step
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
    own = Source.of(cases, kept[0].salt if is_resumed else _new_salt())
    if is_resumed and own.covers(kept[0]):
        kept = kept[1:]
    stored = dataclasses.asdict(Seen((own, *kept), earlier.is_complete))
    write_stored(run.splits_file, stored | {"checksum": _checksum(stored)})
