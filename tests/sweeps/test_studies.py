import re

import pytest
from support.tiny import vcc, vcc_json

from vcc_jax.configuration.keys import differences
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.published import recognise
from vcc_jax.sweeps.study import list_studies
from vcc_jax.training.launch import check_method


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("name", list_studies())
def test_every_trial_has_a_valid_config(name, small):
    plan = Plan(Request(name, small=small))
    for trials in plan.settings():
        method = plan.methods[trials[0].method]
        for point in method.known_points() if method.budget else [method.grid_point(trials[0].setting)]:
            for config in (plan.config(trial, point) for trial in trials):
                check_method(config)
                assert not small or (config.pretrained == "none" and config.data.image_size < 224)
    bases = [method.base for method in plan.methods.values()]
    if not (small and name == "vcc_net_comparison"):  # Its ResNets share the small backbone.
        assert all(
            differences(one, other).keys() - {"name"} for i, one in enumerate(bases) for other in bases[:i]
        )
    if name.startswith("dcamil"):
        assert {base.input.window for base in bases} == {100 if "amd" in name else 200}


def test_the_gaze_study_changes_one_thing_at_a_time():
    plan = Plan(Request("does_gaze_help"))
    alone, ours, other, unaligned = (method.base for method in plan.methods.values())
    assert differences(ours, other) == {"train.gaze": ("own", "other")}
    assert differences(ours, unaligned) == {"loss.align.weight": (0.5, 0)}
    changed = {key for key in differences(ours, alone) if not key.startswith("loss.")}
    assert (changed, list(alone.loss)) == ({"model.generator", "model.attention"}, ["cls"])
    assert len(plan.listing()) == 12


def test_every_published_figure_is_in_a_study(shared):
    rows = [
        line for line in (shared / "spec/published_results.md").read_text().splitlines() if line[:1] == "|"
    ]
    printed = {
        round(float(n) / (1 if n[0] == "." else 100), 4) for n in re.findall(r"\d*\.\d+", " ".join(rows))
    }
    methods = [method for name in list_studies() for method in Plan(Request(name)).methods.values()]
    assert {
        value for m in methods for own in m.variant.published.values() for value in own.values()
    } == printed


@pytest.mark.parametrize(
    ("classes", "training", "test", "expected"),
    [
        (("normal", "pneumothorax"), 1000, 250, "SIIM-ACR"),
        (("Normal", "CHF", "Pneumonia"), 960, 107, "EGD-CXR"),
        (("0", "1"), 820, 200, "DR-Gaze"),
        (("normal", "pneumothorax"), 500, 250, None),
        (("normal", "pneumothorax"), 10000, 250, None),
        (("normal", "polyp"), 1000, 250, None),
    ],
)
def test_only_a_papers_whole_data_set_is_recognised(classes, training, test, expected):
    assert recognise(classes, training, test) == expected


def test_the_command_lists_studies_and_trials_and_names_mistakes(capsys):
    assert "does_gaze_help" in vcc_json(capsys, "sweep")
    trials = vcc_json(capsys, "sweep", "vcc_net_alpha", "--dry-run", "--only", "alpha 0.5", "--seeds", 2)
    assert [trial["name"] for trial in trials] == ["alpha_0.5-seed0", "alpha_0.5-seed1"]
    for arguments, message in [(["exampel", "--dry-run"], "Did you mean 'example'"), (["example"], "--data")]:
        code, _, err = vcc(capsys, "sweep", *arguments)
        assert (code, message in err) == (2, True)
