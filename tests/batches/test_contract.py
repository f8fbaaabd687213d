"""What models may import, and outputs that are named at run time."""

import subprocess
import sys

import numpy as np
import pytest

from vcc_jax.batches.batch import named_output
from vcc_jax.errors import UserError


def test_importing_batch_brings_no_other_data_code():
    code = "import sys, vcc_jax.batches.batch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    own = {name for name in modules if name.startswith("vcc_jax.")}
    assert own == {"vcc_jax.batches", "vcc_jax.batches.batch", "vcc_jax.errors"}


def test_an_output_is_found_by_any_name_or_refused_with_the_nearest():
    outputs = {"my_logits": np.array([1.0, 2.0]), "heads": {}}
    np.testing.assert_array_equal(named_output(outputs, "my_logits"), [1, 2])
    with pytest.raises(UserError, match="Did you mean 'my_logits'"):
        named_output(outputs, "my_logit")
    with pytest.raises(UserError, match="'heads' is a dict"):
        named_output(outputs, "heads")
