"""A researcher who steps from `train` to a loss term has a short way."""

import traceback
from pathlib import Path

from support.tiny import EXAMPLE_DATA, LINEAR

import vcc_jax


def test_a_term_is_at_most_12_frames_and_6_files_from_train(tmp_path):
    package, paths = str(Path(vcc_jax.__file__).parent), []

    def probe(outputs, batch):
        frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(package)]
        if "gradients" in [frame.name for frame in frames]:
            paths.append(frames)
        return vcc_jax.Term.mean_of(outputs["logits"][:, 0] ** 2, batch.valid)

    overrides = {"loss.probe": vcc_jax.term(probe), "train.steps": 1}
    vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=tmp_path, overrides=overrides)
    frames = max(paths, key=len)
    assert frames[0].name == "train" and len(frames) <= 12
    assert len({frame.filename for frame in frames}) <= 6
