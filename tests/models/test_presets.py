"""By tracing alone: every preset's training step builds, at its own size and at others."""

import jax
import pytest
from support.xray import smallest, trace_training

import vcc_jax
from vcc_jax.configuration.keys import differences
from vcc_jax.errors import UserError
from vcc_jax.resolution.small import small_overrides
from vcc_jax.training.launch import check_method

PRESETS = list(vcc_jax.list_configs())
NETWORKS = ["swin", "m_sen", "eml_net", "deepgaze", "eg_vit", "gaze_gnn", "gaze_mtl", "effnet_gg"]


@pytest.mark.parametrize("preset", PRESETS)
def test_the_training_step_builds_and_every_term_trains(preset):
    config = vcc_jax.get_config(preset)
    idle = {"align"} if preset == "vcc_net_released" else set()
    assert trace_training(config) == set(config.loss) - idle


@pytest.mark.parametrize("preset", NETWORKS)
def test_an_oblong_image_in_bfloat16_with_remat_and_three_classes(preset):
    config = smallest(preset, {"data.image_size": (32, 160), "precision": "bfloat16", "remat": True})
    assert trace_training(config, classes=3) == set(config.loss)


@pytest.mark.parametrize("preset", ["resnet18", "vit", "swin"])
def test_a_side_that_32_does_not_divide_is_refused(preset):
    with pytest.raises(UserError, match="multiple of 32"):
        check_method(smallest(preset, {"data.image_size": 80})).variable_shapes()


@pytest.mark.parametrize("preset", PRESETS)
def test_small_overrides_shrink_a_preset_and_keep_its_loss(preset):
    config = vcc_jax.get_config(preset, small_overrides(preset))
    assert config.pretrained == "none" and config.loss == vcc_jax.get_config(preset).loss
    assert sum(leaf.size for leaf in jax.tree.leaves(check_method(config).variable_shapes())) < 5e6


def test_the_small_vcc_net_is_the_small_preset():
    small = vcc_jax.get_config("vcc_net", small_overrides("vcc_net"))
    assert differences(small, vcc_jax.get_config("vcc_net_small")).keys() == {"name"}
