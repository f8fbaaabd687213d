import importlib.util
import json
import re

import pytest
from support.tiny import LINEAR, finish, start_vcc, vcc

import vcc_jax
from vcc_jax.benchmark.target import operations

HAS_COMPILER = importlib.util.find_spec("jax_plugins") is not None
LARGEST_KERNEL = 7
MODULE = """HloModule step

%fused (p: f32[4]) -> f32[4] {
  ROOT %negate = f32[4]{0} negate(%p)
}

%body (state: (s32[], f32[4])) -> (s32[], f32[4]) {
  %value = f32[4]{0} get-tuple-element(%state), index=1
  %inner = f32[4]{0} fusion(%value), kind=kLoop, calls=%fused
  ROOT %next = (s32[], f32[4]{0}) tuple(%count, %inner)
}

ENTRY %main (x: bf16[2,8]) -> f32[4] {
  %x = bf16[2,8]{1,0} parameter(0)
  %pair = (f32[4]{0}, pred[8]{0}) fusion(%x), kind=kInput, calls=%fused, metadata={op_name="jit(f)/add"}
  %loop = (s32[], f32[4]{0}) while(%pair), condition=%more, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %sum = f32[4]{0} all-reduce-start(%pair), to_apply=%add
}
"""


def test_launches_in_a_loop_count_for_every_trip():
    launches = [(one.bytes, one.times) for one in operations(MODULE) if one.is_launch]
    assert launches == [(2 * 16 + 4 * 4 + 8, 1), (2 * 4 * 4, 5)]
    assert [one.kind for one in operations(MODULE)].count("all-reduce-start") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "a9"], "Unknown target"),
        (["--target", "h100", "--devices", 12], "whole nodes"),
        (["--target", "h100", "--scaling"], "takes no --scaling"),
        (["--pack", 2], "needs --target"),
        *([] if HAS_COMPILER else [(["--target", "h100"], 'pip install ".[cuda]"')]),
    ],
)
def test_mistakes_are_named(capsys, words, message):
    code, _, said = vcc(capsys, "bench", LINEAR, *words)
    assert code == 2 and message in said


@pytest.mark.skipif(not HAS_COMPILER, reason="needs the cuda extra, but no GPU")
def test_whole_groups_need_fewer_all_reduces_and_a_pack_fewer_launches_a_trial(tmp_path):
    def counts(*words):
        command = ["bench", LINEAR, "--target", "h100", "--json", "train.batch_size=32", *words]
        return json.loads(finish(start_vcc(*command))[0])

    usual, grouped = counts("--devices", 16, "--out", tmp_path), counts("--devices", 16, "train.norm_group=2")
    assert 0 < grouped["all_reduces"] < usual["all_reduces"] and usual["fits"]
    assert (tmp_path / "step.hlo").read_text().count(" all-reduce-start(") == usual["all_reduces"]
    assert counts("--pack", 8)["launches"] < 2 * counts()["launches"]


@pytest.mark.skipif(not HAS_COMPILER, reason="needs the cuda extra, but no GPU")
def test_a_resnet_compiles():
    words = ["bench", "resnet18", "--target", "h100", "--json", "data.image_size=64"]
    assert json.loads(finish(start_vcc(*words))[0])["fits"]


def widest_window(program):
    """The longest side of any convolution's window. A kernel gradient that cuDNN runs has its kernel's."""
    sides = re.findall(
        r"window=\{size=(\d+)x(\d+)", "\n".join(line for line in program.splitlines() if "conv" in line)
    )
    return max((int(side) for pair in sides for side in pair), default=0)


@pytest.mark.skipif(not HAS_COMPILER, reason="needs the cuda extra, but no GPU")
@pytest.mark.parametrize("preset", [name for name in vcc_jax.list_configs() if "probe" not in name])
def test_no_pack_has_a_convolution_whose_window_is_a_whole_map(tmp_path, preset):
    """Compiling all presets takes an hour, so choose some with -k."""
    finish(start_vcc("bench", preset, "--target", "h100", "--pack", 2, "--out", tmp_path))
    assert widest_window((tmp_path / "step.hlo").read_text()) <= LARGEST_KERNEL
