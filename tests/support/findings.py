"""The example data with two findings, of which one is unknown for some cases, and with three grades."""

import shutil

from support.seen import rows_of
from support.tiny import EXAMPLE_DATA

from vcc_jax.files import write_csv

FINDINGS = {"data.label_column": "nodule,Pleural Effusion"}
GRADES = {"data.label_column": "grade", "data.ordinal": True}


def copy_with_findings_and_grades(folder):
    shutil.copytree(EXAMPLE_DATA, folder)
    rows = sorted(rows_of(folder / "labels.csv"), key=lambda row: row["split"])
    for place, row in enumerate(rows):
        row["nodule"] = int(row["label"] == "nodule")
        row["Pleural Effusion"] = "" if place % 5 == 4 else place % 2
        row["grade"] = (2, 10, 1)[place % 3]
    write_csv(folder / "labels.csv", list(rows[0]), [row.values() for row in rows])
    return folder
