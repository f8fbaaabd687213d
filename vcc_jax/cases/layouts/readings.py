"""What a folder of the reading station adds to its labels.csv."""

from collections import Counter, defaultdict

from vcc_jax.cases.layouts.listing import Listing, find_file
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import some
from vcc_jax.tables import column_key, read_table


def report_ties(listing: Listing, settings: DataConfig, problems: Problems) -> None:
    """An image whose readers tie has no `reader_label`, and no row at all unless the data labels it."""
    folder = listing.source.parent
    if not find_file(folder, "station.json") or not (answers := find_file(folder, "answers.csv")):
        return
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read_table(answers, ("id", "before"), optional=()).rows():
        votes[row["id"]][row["before"]] += 1
    column = column_key(settings.label_column)
    if column == "reader_label":
        listing.unlabelled = ("",)
    labelled = {entry.id for entry in listing.entries if entry.columns.get(column)}
    tied = [name for name, own in votes.items() if list(own.values()).count(max(own.values())) > 1]
    if left_out := sorted(set(tied) - labelled):
        problems.warnings.append(
            f"Images left out because their readers tie ({len(left_out):,}): {some(left_out)}. "
            "One more reading breaks a tie."
        )
