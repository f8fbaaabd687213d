"""From a data folder to its cases, with every problem found on the way. Nothing is built here."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vcc_jax.cases.case import Case
from vcc_jax.cases.file_facts import Facts, survey
from vcc_jax.cases.gaze_join import check_readers, join_fixations, match_ids, no_match
from vcc_jax.cases.labels import assign_classes
from vcc_jax.cases.layouts.detect import read_listing
from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.patients import names_a_patient, usual_spellings
from vcc_jax.cases.problems import Problems, some
from vcc_jax.cases.splits import assign_splits
from vcc_jax.configuration.data_settings import Settings
from vcc_jax.errors import UserError
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.imaging import overlays
from vcc_jax.imaging.copies import group_copies
from vcc_jax.imaging.scaling import describe_depth


@dataclass
class Sources:
    """The files and fixations from which a case's record is made."""

    entry: Entry
    image: Facts
    mask: Facts | None = None
    gaze_map: Facts | None = None
    fixations: Fixations | None = None  # Of the chosen readers, including those off the image.

    @property
    def patient(self) -> str | None:
        """As the table, or else the DICOM file, spells it."""
        return next(
            filter(names_a_patient, (self.entry.columns.get("patient", ""), self.image.patient)), None
        )

    @property
    def has_fixations(self) -> bool:
        return self.fixations is not None and len(self.fixations.usable()) > 0

    @property
    def has_gaze(self) -> bool:
        return self.has_fixations or (self.gaze_map is not None and not self.gaze_map.is_black)

    def mask_content(self) -> Any:
        return (self.mask.pixels, self.mask.lossy, self.image.orientation) if self.mask else self.entry.mask

    def gaze_content(self) -> Any:
        if self.fixations is None or not self.has_fixations:
            return (self.gaze_map.pixels, self.image.orientation) if self.gaze_map else None
        readers = self.fixations.usable().by_reader()
        return [(name, hashlib.sha256(own.canonical().data).hexdigest()) for name, own in readers.items()]


@dataclass
class Catalogue:
    layout: str = ""
    classes: tuple[str, ...] = ()
    listed: list[Case] = field(default_factory=list)  # Every readable case, with the folder's split or none.
    cases: list[Case] = field(default_factory=list)  # Those that are used, sorted by id.
    sources: dict[str, Sources] = field(default_factory=dict)
    bit_depth: int | None = None  # Of all 16-bit images.
    problems: Problems = field(default_factory=Problems)

    def fingerprint(self) -> dict[str, str]:
        def digest(values: Iterable[Any]) -> str:
            pairs = zip((case.id for case in self.cases), values, strict=True)
            return hashlib.sha256(
                ascii([pair for pair in pairs if pair[1] is not None]).encode()
            ).hexdigest()[:16]

        sources = [self.sources[case.id] for case in self.cases]
        return {
            "labels": digest(self.classes[case.label] for case in self.cases),
            "images": digest(case.pixels for case in self.cases),
            "gaze": digest(source.gaze_content() for source in sources),
            "masks": digest(source.mask_content() for source in sources),
            "splits": digest(case.split for case in self.cases),
            "patients": digest(source.patient for source in sources),
            "domains": digest(case.domain for case in self.cases),
        }


def read_catalogue(
    data: Path,
    settings: Settings,
    *,
    classes: Sequence[str] | None = None,
    make_splits: bool = True,
) -> Catalogue:
    catalogue = Catalogue()
    problems = catalogue.problems
    with problems.collecting():
        listing = read_listing(data, settings, problems)
        catalogue.layout = listing.layout
        _drop_repeated_ids(listing, problems)
        catalogue.classes, labelled = assign_classes(listing, settings, classes, problems)
        if not labelled:
            raise UserError(f"data.drop_classes leaves no case of {listing.source}.")
        sources, catalogue.bit_depth = _read_files(
            data, listing, [entry for entry, _ in labelled], settings, problems
        )
        catalogue.sources = sources
        _report_depth(catalogue)
        gazed = _attach_fixations(listing, sources, settings, problems, for_training=classes is None)
        usable = [
            _case(sources[entry.id], label) for entry, label in labelled if entry.id in sources and label >= 0
        ]
        catalogue.listed = _relate(sorted(usable, key=lambda case: case.id), problems)
        catalogue.cases = assign_splits(catalogue.listed, settings, problems, make=make_splits, gazed=gazed)
        if classes is None and not problems.errors:
            _check_classes(catalogue, listing, settings, make_splits)
    return catalogue


def _drop_repeated_ids(listing: Listing, problems: Problems) -> None:
    first: dict[str, Entry] = {}
    for entry in listing.entries:
        if (other := first.setdefault(entry.id, entry)) is not entry:
            hint = "" if "id" in entry.columns else " Without an id column, the id is the file's name."
            problems.errors.append(f"{entry.where}: duplicate id {entry.id!r}, also in {other.where}.{hint}")
    listing.entries = list(first.values())


def _read_files(
    data: Path, listing: Listing, entries: Sequence[Entry], settings: Settings, problems: Problems
) -> tuple[dict[str, Sources], int | None]:
    """The readable cases' sources, and the bit depth."""

    def files(entry: Entry) -> list[tuple[str, Path]]:
        roles = {"image": entry.image, "mask": entry.mask, "gaze_map": entry.gaze_map}
        return [(role, path) for role, path in roles.items() if isinstance(path, Path)]

    found, bit_depth = survey(data, (file for entry in entries for file in files(entry)), settings.bit_depth)
    sources = {}
    for entry in entries:
        good: dict[str, Facts] = {}
        for role, path in files(entry):
            try:
                if isinstance(facts := found[role, path], str):
                    raise UserError(facts)
                if "image" in good and not listing.maps_are_stretched:
                    overlays.check_fit(path, facts.size, good["image"].size, good["image"].orientation)
                good[role] = facts
            except UserError as error:
                problems.errors.append(str(error) if entry.where == str(path) else f"{entry.where}: {error}")
        if "image" in good:
            sources[entry.id] = Sources(entry, good["image"], good.get("mask"), good.get("gaze_map"))
    return sources, bit_depth


def _report_depth(catalogue: Catalogue) -> None:
    images = (source.image for source in catalogue.sources.values())
    depths = Counter(image.inferred_bits for image in images if image.inferred_bits and not image.is_flat)
    if not depths or not catalogue.bit_depth:
        return
    catalogue.problems.notes.append(describe_depth(catalogue.bit_depth))
    if min(depths) <= catalogue.bit_depth - 4:
        counts = some(f"{count:,} fit in {bits} bits" for bits, count in sorted(depths.items()))
        catalogue.problems.warnings.append(
            f"At a bit depth of {catalogue.bit_depth}, some 16-bit images are nearly black ({counts}). "
            "If they come from a detector with fewer bits, save all images at one depth."
        )


def _attach_fixations(
    listing: Listing, sources: dict[str, Sources], settings: Settings, problems: Problems, for_training: bool
) -> set[str]:
    """Returns the ids with gaze from any reader, so that choosing readers moves no split."""
    gazed = {name for name, source in sources.items() if source.has_gaze}
    table = listing.fixations
    if table is None:
        return gazed
    if not table.by_id:
        problems.warnings.append(f"{table.path} has no fixations.")
        return gazed
    problems.notes += table.notes
    ids = [entry.id for entry in listing.entries]
    matches = match_ids(table, ids)
    if not matches:
        problems.errors.append(no_match(table, ids))
    elif strays := [name for name in table.by_id if name not in matches]:
        problems.notes.append(
            f"{table.path.name}: {sum(len(table.by_id[name]) for name in strays):,} fixations of "
            f"{len(strays):,} ids that have no case are left out ({some(strays, 2)})."
        )
    readers = settings.readers
    try:
        check_readers(table, readers)
    except UserError as error:
        if for_training:
            problems.errors.append(str(error))
        elif not any(len(own.of_readers(readers)) for own in table.by_id.values()):
            problems.notes.append(
                f"{table.path.name} has none of data.readers, so all of its readers are used."
            )
            readers = ()
    matches = {name: case for name, case in matches.items() if case in sources}
    joined = join_fixations(table, matches, {name: source.image.size for name, source in sources.items()})
    seen = {name for name, own in joined.items() if len(own.usable())}
    if joined and not seen:
        problems.errors.append(
            f"No fixation in {table.path} lies on its image with a weight above 0. "
            "Are they screen coordinates, or is data.gaze_units wrong?"
        )
    for name, own in joined.items():
        sources[name].fixations = own.of_readers(readers)
    return gazed | seen


def _case(source: Sources, label: int) -> Case:
    entry = source.entry
    domain = entry.columns.get("domain") or None
    return Case(
        entry.id,
        entry.image,
        label,
        entry.split,
        source.patient,
        domain,
        source.image.pixels,
        source.has_gaze,
        entry.columns,
        source.image.signature,
    )


def _relate(cases: Sequence[Case], problems: Problems) -> list[Case]:
    """Gives each patient one spelling, and marks the copies of each picture."""
    spellings = usual_spellings(case.patient for case in cases if case.patient)
    if respelt := [f"{name!r} is {usual!r}" for name, usual in spellings.items() if name != usual]:
        problems.notes.append(f"Patients spelt in several ways count once: {some(respelt, 4)}.")
    originals = group_copies([case.signature for case in cases])
    return [
        replace(case, patient=spellings.get(case.patient or ""), copy_of=cases[original].pixels)
        for case, original in zip(cases, originals, strict=True)
    ]


def _check_classes(catalogue: Catalogue, listing: Listing, settings: Settings, for_training: bool) -> None:
    """A class that cannot be learned is usually a mistyped label."""
    classes, errors = catalogue.classes, catalogue.problems.errors
    counts = Counter(case.label for case in catalogue.listed)
    trained = {case.label for case in catalogue.cases if case.split == "train"}
    patients = {case.patient for case in catalogue.listed}
    if len(classes) < 2:
        raise UserError(f"{listing.source} has one class, {classes[0]!r}. Training needs two or more.")
    if len(classes) > max(20, len(catalogue.listed) // 2):
        raise UserError(
            f"{listing.source}: {settings.label_column} has {len(classes):,} values, too many for classes."
        )
    if not for_training:
        return
    if len(patients) == 1 and None not in patients:
        raise UserError(
            f"Every case in {listing.source} has the patient {patients.pop()!r}, so none can be held out. "
            "If that is an anonymiser's placeholder, add a patient column to labels.csv."
        )
    if not trained:
        raise UserError(f"{listing.source} has no training cases.")
    first = {case.label: catalogue.sources[case.id].entry.where for case in catalogue.listed[::-1]}
    remedy = "Correct it, or use data.merge_classes or data.drop_classes."
    keep = "To keep a class of one case, list the classes in data.classes."
    for label, name in enumerate(classes):
        if label not in counts:
            errors.append(f"data.classes names {name!r}, which no case in {listing.source} has.")
        elif label not in trained:
            errors.append(f"{first[label]}: unknown label {name!r}: no training case has it. {remedy}")
        elif counts[label] == 1 and len(classes) > 2 and max(counts.values()) > 2 and not settings.classes:
            errors.append(f"{first[label]}: unknown label {name!r}: no other case has it. {remedy} {keep}")
