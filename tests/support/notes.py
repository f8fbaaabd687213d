"""Checkpoints without weights, for tests that only read a run's records."""

import shutil

from vcc_jax.files import write_json
from vcc_jax.runs.run import sealed


def note_checkpoint(slot, step):
    shutil.rmtree(slot, ignore_errors=True)
    write_json(slot / "1" / "notes" / "metadata", sealed({"step": step}))
