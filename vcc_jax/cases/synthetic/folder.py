"""Writes drawn cases as a data folder."""

import filecmp
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from vcc_jax.cases.synthetic.fundus import draw_fundus
from vcc_jax.cases.synthetic.xray import draw_xray
from vcc_jax.errors import UserError, choose
from vcc_jax.files import local_path, write_csv

CASES = range(6, 1_000_001)
SIZES = range(32, 4097)
VALIDATION_SHARE = 0.15
TEST_SHARE = 0.25


class SyntheticTask(NamedTuple):
    positive: str
    description: str


TASKS = {
    "xray": SyntheticTask(
        "nodule", "Chest-like pictures. The gaze scans the lungs and dwells on the nodule, if any."
    ),
    "fundus": SyntheticTask(
        "lesion",
        "Fundus-like pictures. The gaze visits five places alike in both classes; one holds the lesion.",
    ),
    "shortcut": SyntheticTask(
        "nodule",
        "Chest-like pictures. A white square in an upper corner marks exactly the nodule cases in train and\n"
        "validation, and half of each class in test (the `marker` column). The gaze dwells on the nodule.",
    ),
}


def make_synthetic(
    out: str | Path, task: str = "xray", cases: int = 400, size: int = 128, seed: int = 0
) -> Path:
    """Writes a data folder of square images with lesion masks, balanced splits and synthetic gaze.

    `task` is "xray", "fundus" or "shortcut". The same call again changes nothing; a call that would
    replace any file with different content is refused.
    """
    choose(TASKS, task, "synthetic task")
    for name, value, allowed in (
        ("cases", cases, CASES),
        ("size", size, SIZES),
        ("seed", seed, range(2**63)),
    ):
        if not isinstance(value, int | np.integer) or int(value) not in allowed:
            raise UserError(
                f"{name} must be a whole number from {allowed[0]} to {allowed[-1]:,}, not {value!r}."
            )
    out = local_path(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as draft:
        _write(Path(draft), task, cases, size, seed)
        _move_without_replacing(Path(draft), out)
    return out


def _plan(cases: int, rng: np.random.Generator) -> list[tuple[str, bool, bool]]:
    """Each case's split, whether it has a lesion, and whether the shortcut task marks it."""
    validation, test = (2 * max(1, round(share * cases / 2)) for share in (VALIDATION_SHARE, TEST_SHARE))
    plan = []
    for split, count in (("train", cases - validation - test), ("validation", validation), ("test", test)):
        for index in range(count):
            has_lesion = index % 2 == 1
            is_marked = index % 4 >= 2 if split == "test" else has_lesion
            plan.append((split, has_lesion, is_marked))
    return [plan[index] for index in rng.permutation(cases)]


def _write(folder: Path, task: str, cases: int, size: int, seed: int) -> None:
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    labels, fixations = [], []
    plan = _plan(cases, np.random.default_rng(seed))
    for index, (split, lesion, marker) in enumerate(
        tqdm(plan, "Drawing", delay=2, leave=False, disable=None)
    ):
        rng = np.random.default_rng([seed, index + 1])
        if task == "fundus":
            drawing = draw_fundus(rng, size, lesion)
        else:
            drawing = draw_xray(rng, size, lesion, marker and task == "shortcut")
        name = f"case{index:04}"
        image = f"images/{name}.png"
        mask = f"masks/{name}.png" if lesion else ""
        Image.fromarray(drawing.image).save(folder / image, compress_level=1)
        if mask:
            Image.fromarray(drawing.mask.astype(np.uint8) * 255).save(folder / mask)
        row = [name, image, TASKS[task].positive if lesion else "normal", split, f"patient{index:04}", mask]
        labels.append([*row, int(marker)] if task == "shortcut" else row)
        fixations += [(name, f"{x:.4f}", f"{y:.4f}", round(time)) for x, y, time in drawing.fixations]
    header = ["id", "image", "label", "split", "patient", "mask"]
    write_csv(folder / "labels.csv", [*header, "marker"] if task == "shortcut" else header, labels)
    write_csv(folder / "fixations.csv", ["id", "x", "y", "duration"], fixations)
    (folder / "SYNTHETIC.md").write_text(
        "# Synthetic data\n\n"
        "A program drew these images and their gaze. They show no patient and no reader.\n\n"
        f"{TASKS[task].description}\n"
        "Fixations are fractions of the image, from the top left; durations are in milliseconds.\n\n"
        f'    vcc_jax.make_synthetic(out, task="{task}", cases={cases}, size={size}, seed={seed})\n'
    )


def _move_without_replacing(draft: Path, out: Path) -> None:
    # labels.csv goes last: a folder that has it is whole.
    names = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (name == Path("labels.csv"), name))
    for name in reversed(names):
        if (out / name).exists() and not filecmp.cmp(draft / name, out / name, shallow=False):
            raise UserError(
                f"{out / name} exists with other content, and was left as it is. "
                "Choose an empty folder for the synthetic data."
            )
    for name in names:
        if not (out / name).exists():
            (out / name).parent.mkdir(exist_ok=True)
            (draft / name).rename(out / name)
