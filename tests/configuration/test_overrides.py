import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import vcc, vcc_json

from vcc_jax import UserError, get_config, list_configs
from vcc_jax.configuration.keys import flatten, to_plain
from vcc_jax.losses.registry import TERMS, resolve
from vcc_jax.runtime.terms import bind_term
from vcc_jax.user_code.bundle import Bundle, run_file

KEYS = sorted(flatten(get_config("vcc_net")))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.learning_rate", "1e-3", 0.001),
        ("model.alpha", "1", 1.0),
        ("train.steps", "5", 5),
        ("remat", "TRUE", True),
        ("pretrained", "none", "none"),
        ("data.image_size", "64,96", (64, 96)),
        ("data.image_size", "[64, 96]", (64, 96)),
        ("model.head", "32", (32,)),
        ("train.freeze", "generator/encoder,head", ("generator/encoder", "head")),
        ("data.label_column", "007", "007"),
    ],
)
def test_text_is_read_as_the_key_needs(key, text, value):
    found = flatten(get_config("vcc_net", {key: text}))[key]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("model.alpah", "1", "Did you mean 'model.alpha'"),
        ("loss.algin.weight", "1", "Did you mean 'loss.align.weight'"),
        ("loss.align.wieght", "1", "Did you mean 'loss.align.weight'"),
        ("train.learning_rate", "0,001", "must be a number"),
        ("train.batch_size", "2.5", "whole number"),
        ("train.learning_rate", "1e999", "0 or more"),
        ("precision", "half", "float32, bfloat16, float64"),
        ("data.image_size", "100000", "up to 4096"),
        ("train", "5", "group of keys"),
    ],
)
def test_mistakes_are_named(key, text, message):
    with pytest.raises(UserError, match=message):
        get_config("vcc_net", {key: text})


@given(
    st.sampled_from(KEYS),
    st.one_of(st.text(max_size=8), st.sampled_from(["None", "{}", "[]", "-1", "{1:2}", "1j"])),
)
def test_any_text_gives_a_config_or_a_message(key, text):
    try:
        assert to_plain(get_config("vcc_net", {key: text}))["train"]
    except UserError as error:
        assert key.split(".")[0] in str(error)


def test_terms_are_added_replaced_and_removed():
    changes = {
        "loss.cc.weight": "2",
        "loss.cc.function": "gaze_cc",
        "loss.aux.function": "focal",
        "loss.hard": "None",
    }
    loss = get_config("vcc_net", changes).loss
    assert (loss.cc.function, loss.cc.weight, "hard" in loss) == ("gaze_cc", 2.0, False)
    assert (loss.aux.function, loss.aux.weight, loss.aux.output) == ("focal", 0.5, "aux_logits")


def test_a_mistyped_assignment_in_python_is_refused():
    config = get_config("vcc_net")
    config.train.epoch = 3
    with pytest.raises(UserError, match=r"Did you mean 'train.epochs'"):
        get_config(config)


def test_every_preset_prints_keys_that_can_be_typed_back(capsys):
    assert vcc_json(capsys, "configs") == list_configs()
    for name in list_configs():
        typed = dict(line.split("=", 1) for line in vcc(capsys, "configs", name)[1].splitlines())
        assert to_plain(get_config(name, typed)) == vcc_json(capsys, "configs", name)


def test_help_imports_nothing_heavy():
    script = (
        "import sys, vcc_jax.cli.main as cli; cli.build_parser(); print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("name", TERMS)
def test_every_option_of_a_shipped_term_can_be_typed(name):
    defaults = resolve(name).__kwdefaults__ or {}
    typed = {f"loss.new.{option}": str(default) for option, default in defaults.items()}
    entry = get_config("vcc_net", {"loss.new.function": name} | typed).loss.new
    assert dict(bind_term("new", entry.to_dict()).options) == defaults


@pytest.mark.parametrize(
    ("preset", "words", "value"),
    [
        ("vcc_net", "loss.soft.scale=1", 1.0),
        ("vcc_net", "loss.cls.class_weights=1,3 loss.cls.function=weighted_cross_entropy", (1, 3)),
        ("vcc_net", "loss.cls.class_weights=1,3", (1, 3)),
        ("vcc_net", "loss.soft.per_example=false", False),
        ("swin", "model.depths=2,2,18,2", (2, 2, 18, 2)),
        ("dcamil_dr", "input.shuffle=False", False),
        ("ms_da_mil", "stages.2_joint.model.reversal_rate=0.5", 0.5),
    ],
)
def test_keys_that_a_preset_leaves_at_their_defaults_are_accepted(preset, words, value):
    overrides = dict(word.split("=") for word in words.split())
    assert flatten(get_config(preset, overrides))[next(iter(overrides))] == value


def test_an_option_of_another_term_names_that_term():
    with pytest.raises(UserError, match=r"add loss.cls.function=focal"):
        get_config("vcc_net", {"loss.cls.gamma": "1"})
    with pytest.raises(UserError, match=r"loss.soft.scale must be a number"):
        get_config("vcc_net", {"loss.soft.scale": "large"})


def test_a_function_of_a_config_file_reaches_another_process_behind_its_bundle(tmp_path):
    (tmp_path / "neighbour.py").write_text("ANSWER = 42")
    (tmp_path / "mine.py").write_text("import neighbour\ndef answer(): return neighbour.ANSWER")
    function = run_file(tmp_path / "mine.py").answer
    reader = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1]())"
    sent = pickle.dumps((Bundle.installed(), function))
    assert subprocess.check_output([sys.executable, "-c", reader], input=sent).strip() == b"42"
