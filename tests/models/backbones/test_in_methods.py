"""By tracing alone: every backbone serves every method that takes one."""

import functools
import logging
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from support.xray import smallest

from vcc_jax.batches.examples import blank_summary
from vcc_jax.errors import UserError
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones import vit
from vcc_jax.runtime.method import Method
from vcc_jax.training.start import starting_variables


class OneMap(nn.Module):
    """A plain Linen module, with a stride that no shipped backbone has."""

    @nn.compact
    def __call__(self, image, train):
        return nn.BatchNorm(use_running_average=not train)(nn.Conv(6, (5, 5), 5)(image))


TINY_DINO = functools.partial(vit.VisionTransformer, vit.Size(8, 1, 2, patch=14, layer_scale=True))
# One preset for each way of reading a backbone's maps. All bag methods but MS-DA-MIL share DCAMIL's.
READERS = ["ga_net18", "gaze_mtl", "m_sen", "eml_net", "deepgaze", "dcamil_dr", "ms_da_mil"]


def method_of(preset, backbone, overrides=None):
    is_bag = smallest(preset).input.kind == "bag"
    size = {"input.patch_size": 48, "input.patches": 2} if is_bag else {"data.image_size": (64, 96)}
    size |= {"data.image_size": 800} if is_bag else {}
    return Method.from_config(smallest(preset, size | {"model.backbone": backbone} | (overrides or {})), 3)


def traced(method):
    """The shapes of the outputs in training, and of the variables."""

    def run():
        summary = method.cast(blank_summary(method.canvas, 3))
        batch = method.batch(*jax.tree.map(jax.numpy.asarray, (method.blank_examples(2), summary)))
        return method.model.init_with_output(jax.random.key(0), batch, Context(train=True))

    return jax.eval_shape(run)


def assert_serves(preset, backbone):
    outputs, variables = traced(method_of(preset, backbone))
    assert outputs["logits"].shape == (2, 3) and variables["params"]["backbone"]
    if "attention" in outputs:
        assert outputs["attention"].shape == (2, 64, 96)


@pytest.mark.parametrize("preset", READERS)
@pytest.mark.parametrize("backbone", [TINY_DINO, "swin_pico", OneMap], ids=["dino", "swin", "own"])
def test_each_kind_of_maps_serves_each_way_of_reading_them(preset, backbone):
    assert_serves(preset, backbone)


@pytest.mark.parametrize(
    ("preset", "backbone"),
    [("dcamil_dr", "convnext_tiny"), ("dcamil_dr", "vig_pico"), ("eg_vit", "dinov2_small")],
)
def test_the_other_architectures_serve_too(preset, backbone):
    assert_serves(preset, backbone)


@pytest.mark.parametrize("preset", ["resnet18", "vit"])
def test_a_vit_reads_an_image_of_any_size(preset):
    outputs, _ = traced(method_of(preset, "vit_pico", {"data.image_size": (50, 75)}))
    assert outputs["features"].shape == (2, 3, 5, 16)


def test_a_vit_has_the_same_variables_as_a_backbone_and_under_its_class_token():
    pooled, token = (traced(method_of(preset, "vit_pico"))[1] for preset in ("resnet18", "vit"))
    assert pooled == token
    names = {"patch_embed", "cls_token", "pos_embed", "blocks_0", "blocks_1", "norm"}  # As runs store them.
    assert set(token["params"]["backbone"]) == names


class Pooled(nn.Module):
    def __call__(self, image):
        return image.mean((1, 2))


class Deterministic(nn.Module):
    def __call__(self, image, deterministic):
        return image


@pytest.mark.parametrize(
    ("preset", "backbone", "message"),
    [
        ("resnet18", Pooled, r"Pooled returned \(2, 3\)\. It must return a map"),
        ("resnet18", Deterministic, "takes 'deterministic'"),
        ("resnet18", np.sum, "a name or a Linen module class"),
        ("vit", "resnet18", "reads a class token"),
    ],
)
def test_what_cannot_be_a_backbone_is_explained(preset, backbone, message):
    with pytest.raises(UserError, match=message):
        traced(method_of(preset, backbone))


def test_each_new_run_says_once_what_is_resized_or_lowered(caplog):
    method = Method.from_config(smallest("vig", {"data.image_size": (32, 64)}), 2)
    with caplog.at_level(logging.INFO, "vcc_jax"):
        for _ in range(2):
            starting_variables(method, 0, [], ("a", "b"))
        method.variable_shapes()  # As predicting does.
    assert caplog.messages == 2 * [
        "The position table of the ViG is resized from 8 x 8 to 8 x 16.",
        "The number of neighbours k is lowered from 9 to 8 where a graph has only 8 to choose from.",
    ]


@pytest.mark.parametrize(
    ("preset", "backbone", "weights"),
    [
        ("resnet18", "resnet34", "resnet34.a1_in1k"),
        ("dense_gaze", "seresnext26d_32x4d", "seresnext26d_32x4d.bt_in1k"),
        ("vit", "vit_tiny_patch16_224.augreg_in21k", "vit_tiny_patch16_224.augreg_in21k"),
    ],
)
def test_a_timm_name_gives_the_shape_and_the_weights(preset, backbone, weights):
    assert_serves(preset, backbone)
    assert method_of(preset, backbone).model.pretrained_parts()["backbone"].default_weights() == weights


def test_another_name_points_to_timm_and_timm_to_its_extra(monkeypatch):
    with pytest.raises(UserError, match=r"works frozen, as model\.backbone=timm:NAME"):
        traced(method_of("resnet18", "regnety_002"))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r'pip install "\.\[torch\]"'):
        traced(method_of("resnet18", "timm:regnety_002"))
