"""What the benchmarks report, and that the step lowers for accelerators. No test here judges a time."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from support.tiny import EXAMPLE_DATA, LINEAR, PRESET, TINY, finish, start_vcc

import vcc_jax
from vcc_jax.benchmark.workload import Workload
from vcc_jax.cli.huge_pages import with_huge_pages
from vcc_jax.runtime.devices import select_devices


def test_bench_imports_no_data_library():
    script = (
        "import json, sys, vcc_jax\n"
        f"result = vcc_jax.bench({str(LINEAR)!r}, steps=1)\n"
        "libraries = {'grain', 'tensorflow_datasets', 'pydicom'}\n"
        "print(json.dumps([result, sorted(libraries & set(sys.modules))]))"
    )
    result, imported = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert imported == []
    assert all(result[key] > 0 for key in ("train_step_s", "predict_s", "peak_memory_gb", "flops_per_second"))
    assert result["images_per_second"] == pytest.approx(6 / result["train_step_s"]) and "compile_s" in result


def test_scaling_on_virtual_devices(tmp_path):
    options = ["--steps", 1, "--data", EXAMPLE_DATA, "--out", tmp_path, "--profile", tmp_path / "trace"]
    out, _ = finish(start_vcc("bench", LINEAR, "--scaling", "--devices", 2, *options))
    result = json.loads((tmp_path / "scaling.json").read_text())
    assert "Virtual CPU devices" in out and result["virtual_devices"]
    assert [(row["devices"], row["batch_size"]) for row in result["strong"] + result["weak"]] == [
        (1, 6),
        (2, 6),
        (1, 6),
        (2, 12),
    ]
    one, two = result["weak"]
    assert two["efficiency"] == pytest.approx(one["train_step_s"] / two["train_step_s"])
    assert 0 <= two["data_wait_share"] < 1
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG") and any(
        (tmp_path / "trace").rglob("*.xplane.pb")
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        (PRESET, TINY | {"precision": "bfloat16", "remat": True}),
        ("dcamil_small", {"model.backbone": "resnet_pico"}),
    ],
)
def test_the_training_step_lowers_for_accelerators(preset, overrides, platform):
    text = Workload(vcc_jax.get_config(preset, overrides), select_devices(1)).lower(platform).as_text()
    assert "stablehlo.convolution" in text
    assert not any(sign in text for sign in ("LayoutConstraint", "_kernel_gradient", "callback"))


def test_a_step_donates_its_state_and_reads_nothing_back():
    workload = Workload(vcc_jax.get_config(LINEAR), select_devices(1))
    before = jax.tree.leaves(workload.state)
    with jax.transfer_guard_device_to_host("disallow"):
        workload.train()
    assert all(array.is_deleted() for array in before)


def test_remat_changes_no_result():
    results = []
    for remat in (False, True):
        workload = Workload(vcc_jax.get_config(PRESET, TINY | {"remat": remat}), select_devices(1))
        workload.train()
        results.append(
            (workload.train(), workload.state["batch_stats"], workload.state["optimizer"]["scaling"].mu)
        )
    jax.tree.map(lambda plain, saved: np.testing.assert_allclose(plain, saved, atol=1e-4), *results)


def test_remat_halves_the_memory_that_the_compiler_lays_out():
    keys = {"model.size": "nano", "train.batch_size": 32}
    plain, saving = (
        Workload(vcc_jax.get_config("vit", keys | {"remat": remat}), select_devices(1)).step_memory_gb()
        for remat in (False, True)
    )
    assert saving < 0.5 * plain


def test_the_users_own_page_setting_is_kept():
    own = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}
    assert with_huge_pages(own) == own
    assert with_huge_pages(with_huge_pages({})) == with_huge_pages({})
