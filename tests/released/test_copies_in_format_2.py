"""Format 2 knew fewer kinds of copies. Its runs and built data sets go on recognising their cases."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps
from support.seen import folder_of, rows_of, write_rows

import vcc_jax
from vcc_jax.runs.leakage import read_seen, recognise
from vcc_jax.runs.run import Run

RELEASED = Path(__file__).with_name("format-2")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def make_twins():
    """The table that `twins/` was trained on: each picture and its mirror image, without splits or patients."""
    rows = []
    for row in rows_of(Path("data/labels.csv")):
        mirrored = f"mirrored_{row['id']}.png"
        with Image.open(Path("data", row["image"])) as image:
            ImageOps.mirror(image).save(Path("data", mirrored))
        rows += [{"image": name, "label": row["label"]} for name in (row["image"], mirrored)]
    write_rows(Path("data/twins.csv"), rows)
    return "data/twins.csv"


def roles(run, data):
    cases = vcc_jax.open_dataset(data, {"image_size": 32}, make_splits=False).cases
    found = recognise(read_seen(Run(Path(run))), cases, unrelated=False)
    return dict(zip((case.id for case in cases), found.splits, strict=True))


def test_a_run_recognises_renamed_and_recompressed_copies():
    rows = rows_of(Path("data/labels.csv"))
    copies = [
        {"id": f"x{row['id']}", "image": Path("data", row["image"]), "label": row["label"]} for row in rows
    ]
    assert roles("own", folder_of(Path("copies"), copies, "jpg")) == {
        f"x{row['id']}": row["split"] for row in rows
    }


def test_a_built_data_set_gets_the_signatures_of_its_source():
    built, source = (vcc_jax.open_dataset(data, {"image_size": 32}).cases for data in ("built", "data"))
    assert [case.signature for case in built] == [case.signature for case in source]


@pytest.mark.slow
def test_a_run_that_parted_twins_trains_further_on_its_splits_and_scores_no_twin():
    def splits():
        (own,) = json.loads(Path("twins/splits.json").read_text())["sources"]
        return {digest["pixels"]: digest["split"] for digest in own["traces"]}

    data, released = make_twins(), splits()
    cases = vcc_jax.open_dataset(data, {"image_size": 32}).cases
    assert {case.pixels: case.split for case in cases} != released
    tested = {case.id for case in cases if released[case.pixels] == "test"}
    with_twin = {
        name for name in tested if {name.removeprefix("mirrored_"), f"mirrored_{name}"} - {name} & tested
    }
    assert with_twin < tested
    for steps in (2, 3, 4):
        assert {name for name, role in roles("twins", data).items() if role == "test"} == with_twin
        run = vcc_jax.train("own.py", data=data, out="twins", overrides={"train.steps": steps})
        assert run.saved_step("latest") == steps and splits() == released
