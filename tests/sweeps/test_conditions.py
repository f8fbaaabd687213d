"""A study's conditions: every method runs under each, is compared within it, and gets a verdict."""

import pytest
from support.sweeps import calls
from support.tiny import EXAMPLE_DATA

import vcc_jax
from vcc_jax import Condition, Study, UserError, Variant
from vcc_jax.sweeps import launch
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.plots import by_condition
from vcc_jax.sweeps.study import load_study

STUDY = Study(
    {"plain": "vcc_net_small", "far": Variant("vcc_net_small", {"model.alpha": 3.0})},
    conditions={"few": Condition({"train.cases": 8}), "all": Condition(metric="accuracy")},
    seeds=(0, 1),
    baseline="plain",
    verdict=lambda conditions: [f"{name} by {own['metric']}." for name, own in conditions.items()],
)


def test_methods_are_paired_within_each_condition(sweep, tmp_path):
    sweep(STUDY)
    results = vcc_jax.read_sweep(tmp_path / "out")
    assert len(calls(tmp_path / "data")) == 8
    assert results.format("markdown").endswith("few by auc.\n\nall by accuracy.")
    for name, own in results.conditions.items():
        groups = {method: results.runs[f"{method} ({name})"] for method in STUDY.methods}
        assert (
            own["pairs"]
            == vcc_jax.compare([], groups=groups, metric=own["metric"], baseline="plain")["pairs"]
        )
    assert [run.name for run in results.runs["far (few)"]] == ["far_few-seed0", "far_few-seed1"]
    titles = [axes.get_title("left") for axes in by_condition(results.conditions, "plain").axes]
    assert titles == ["few", "", "all", ""]


def test_only_and_skip_take_methods_conditions_and_arms():
    def arms(**choice):
        return {name: own.base.train.cases for name, own in Plan(Request(STUDY, **choice)).methods.items()}

    assert arms(only=["few"]) == {"plain (few)": 8, "far (few)": 8}
    assert arms(only=["far", "all"]) == {"far (all)": None}
    assert arms(skip=["plain", "far (all)"]) == {"far (few)": 8}
    with pytest.raises(UserError, match="leaves no method"):
        arms(skip=["few", "all"])


def test_the_gaze_study_leaves_out_what_the_data_does_not_allow():
    left_out = launch._left_out(Plan(Request("does_gaze_help", {"data.image_size": 32})), EXAMPLE_DATA)
    assert list(left_out) == ["few labels", "few labels and a marker"]


@pytest.mark.parametrize(
    ("no_gaze", "other", "finding"),
    [
        ((-0.2, -0.1), (-0.2, -0.1), "gaze helps, and it matters that it is the image's own"),
        (
            (-0.2, -0.1),
            (-0.2, 0.1),
            "gaze helps, but the image's own is not shown to beat another image's gaze",
        ),
        ((-0.2, 0.1), (-0.2, -0.1), "gaze is not shown to help"),
        ((0.1, 0.2), (-0.2, -0.1), "gaze does harm"),
    ],
)
def test_the_verdict_follows_the_intervals(no_gaze, other, finding):
    pairs = [
        {
            "first": name,
            "second": "own gaze",
            "difference": {"value": (low + high) / 2, "low": low, "high": high},
        }
        for name, (low, high) in {"no gaze": no_gaze, "another image's gaze": other}.items()
    ]
    (sentence,) = load_study("does_gaze_help")[0].verdict({"few labels": {"metric": "auc", "pairs": pairs}})
    assert sentence.startswith(f"With few labels, {finding}. ")
    assert f"({-no_gaze[1]:+.3f} to {-no_gaze[0]:+.3f}) against no gaze" in sentence
