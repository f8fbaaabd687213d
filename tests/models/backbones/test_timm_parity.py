"""Every backbone gives timm's features from the same weights."""

import functools
import json

import jax
import numpy as np
import pytest
from support.timm_reference import NETWORKS, STORED, sample, seeded_image, seeded_tensors

from vcc_jax.errors import UserError
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.registry import build_backbone
from vcc_jax.models.backbones.swin import SwinTransformer
from vcc_jax.models.backbones.vit import VisionTransformer
from vcc_jax.weights import timm_names
from vcc_jax.weights.sources import local_file
from vcc_jax.weights.tensors import read_tensors
from vcc_jax.weights.transfer import fill


@functools.cache
def network(name):
    module = {"vit": VisionTransformer, "swin": SwinTransformer}.get(name, lambda: build_backbone(name))()
    shapes = jax.eval_shape(module.init, jax.random.key(0), seeded_image(NETWORKS[name][1]), Context())
    return jax.jit(module.apply), shapes


def assert_matches(name, tensors, expected):
    apply, shapes = network(name)
    variables = fill(shapes, "", timm_names.naming(name), tensors, name, timm_names.SPARE)
    found = apply(variables, seeded_image(NETWORKS[name][1]), Context())
    for ours, theirs in zip(found, expected, strict=True):
        assert theirs.std() > 0.01
        assert np.abs(sample(ours) - theirs).max() < 1e-4 * np.abs(theirs).max()


@pytest.mark.parametrize("name", NETWORKS)
def test_seeded_weights(name):
    stored = np.load(STORED)
    assert_matches(name, seeded_tensors(json.loads(stored[f"{name}_shapes"].item())), stored[name])


def test_downloaded_resnet18():
    try:
        file = local_file(timm_names.IMAGENET_NAMES["resnet18"])
    except UserError:
        pytest.skip("huggingface.co cannot be reached, and resnet18.tv_in1k is not in its cache")
    assert_matches("resnet18", read_tensors(file), np.load(STORED)["resnet18_imagenet"])
