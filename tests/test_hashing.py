"""Stored files hold these digests. The expected ones come from `sha256sum`."""

import numpy as np
import pytest

from vcc_jax.hashing import array_digest, file_digest, json_digest, sha256, value_digest

ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_text_bytes_arrays_and_files_count_by_their_bytes(tmp_path):
    (tmp_path / "file").write_text("abc")
    strided = np.frombuffer(b"b-c-", np.uint8)[::2]
    assert sha256("a", strided) == sha256(b"abc") == file_digest(tmp_path / "file") == ABC


@pytest.mark.parametrize(
    ("digest", "expected"),
    [
        (value_digest(("é", [1, None])), "bf1bc62c5efcfa1e9d9e46517a1f7b39"),
        (json_digest({"b": "é", "a": (1, None)}), "a7ecfa31489e9c28927c541bb96de73d"),
        (json_digest({"b": 1, "a": 2}, sort_keys=False), "6f21dfd78e16c0562728430c24f1064b"),
        (array_digest(np.array([[1, 2]], "<u2")), "f4a9615d18b9d34cea250ce22e5c5841"),
    ],
)
def test_a_digest_keeps_its_bytes(digest, expected):
    assert digest.startswith(expected)
