"""Every backbone gives timm's features from the same weights."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support.timm_reference import DOWNLOADED, NETWORKS, STORED, sample, seeded_image, seeded_tensors

from vcc_jax.errors import UserError
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.registry import build_backbone, weights_kind
from vcc_jax.models.backbones.vit import ClassTokenTransformer
from vcc_jax.weights import transfer
from vcc_jax.weights.sources import local_file
from vcc_jax.weights.tensors import read_tensors
from vcc_jax.weights.transfer import fill


@functools.cache
def network(name):
    module = ClassTokenTransformer() if name == "vit" else build_backbone(name)
    shapes = jax.eval_shape(module.init, jax.random.key(0), seeded_image(NETWORKS[name][1]), Context())
    return module, jax.jit(module.apply), shapes


def assert_matches(name, tensors, expected):
    module, apply, shapes = network(name)
    tensors = module.renamed(tensors)
    variables = fill(shapes, "", transfer.naming(tensors), tensors, name, transfer.SPARE)
    found = apply(variables, seeded_image(NETWORKS[name][1]), Context())
    for ours, theirs in zip(found, expected, strict=True):
        assert theirs.std() > 0.01
        assert np.abs(sample(ours) - theirs).max() < 1e-4 * np.abs(theirs).max()


def downloaded(source) -> Path:
    try:
        return local_file(source)
    except UserError:
        pytest.skip(f"huggingface.co cannot be reached, and {source} is not in its cache")


@pytest.mark.parametrize("name", NETWORKS)
def test_seeded_weights(name):
    stored = np.load(STORED)
    assert_matches(name, seeded_tensors(json.loads(stored[f"{name}_shapes"].item())), stored[name])


@pytest.mark.parametrize(("name", "source"), DOWNLOADED.items())
def test_downloaded_weights(name, source):
    assert weights_kind(name).default_weights() == source
    assert_matches(name, read_tensors(downloaded(source)), np.load(STORED)[f"{name}_downloaded"])


def test_hugging_faces_file_of_dinov2_gives_the_features_of_timms():
    tensors = read_tensors(downloaded("facebook/dinov2-small"))
    assert "encoder.layer.0.attention.attention.query.weight" in tensors
    assert_matches("dinov2_small", tensors, np.load(STORED)["dinov2_small_downloaded"])
