"""Checkpoints of the authors' code and ImageNet's ViG weights, as generated files with the published names."""

import functools
import http.server
import os
import threading

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy.special import softmax
from support.golden import golden_state_dict, golden_values
from support.tiny import EXAMPLE_DATA, vcc, vcc_json
from support.torch_files import save_pth

import vcc_jax
from vcc_jax import UserError
from vcc_jax.runtime.checkpoints import CheckpointDir
from vcc_jax.runtime.method import Method
from vcc_jax.weights.pretrained import fetch_pretrained, load_pretrained
from vcc_jax.weights.sources import local_file
from vcc_jax.weights.tensors import read_tensors

SMALL = {"a.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "a.steps": np.array(7)}


@pytest.fixture(scope="module")
def tensors():
    return golden_state_dict()


def test_import_then_predict_gives_the_reference_probabilities(tensors, tmp_path, capsys):
    golden, files = golden_values(), [tmp_path / f"{name}.png" for name in "cab"]
    for file, image in zip(files, golden["images"], strict=True):
        Image.fromarray(image).save(file)
    checkpoint = save_pth({"model": tensors}, tmp_path / "best.pth")
    assert vcc(capsys, "import-torch", checkpoint, "--out", tmp_path / "run")[0] == 0
    found = vcc_json(capsys, "predict", tmp_path / "run", *files, "precision=float64")
    assert [one["image"] for one in found] == list(map(str, files))
    probabilities = [list(one["probabilities"].values()) for one in found]
    np.testing.assert_allclose(probabilities, softmax(golden["eval/logits"], -1), atol=1e-9, rtol=0)
    assert "already holds a run" in vcc(capsys, "import-torch", checkpoint, "--out", tmp_path / "run")[2]


def test_three_classes_from_safetensors(tensors, tmp_path):
    layers = ("classifier.pred2.7.", "generator.output_cls_head.4.")
    wider = {
        name: np.concatenate([value, -value[:1]])
        for name, value in tensors.items()
        if name.startswith(layers)
    }
    safetensors.numpy.save_file(tensors | wider, file := tmp_path / "three.safetensors")
    with pytest.raises(UserError, match="has 3 classes"):
        vcc_jax.import_torch(file, out=tmp_path / "run", classes=["a", "b"])
    run = vcc_jax.import_torch(file, out=tmp_path / "run", classes=["Normal", "CHF", "Pneumonia"])
    assert run.record.classes == ("Normal", "CHF", "Pneumonia")
    np.testing.assert_array_equal(
        CheckpointDir(run.best).arrays()["params.head.logits.bias"], wider["classifier.pred2.7.bias"]
    )


def test_imagenet_weights_fill_both_vigs_or_fail(tensors, tmp_path):
    names = [name for name in tensors if name.startswith("classifier.") and "pred2" not in name]
    published = {name.removeprefix("classifier."): tensors[name] for name in names}
    published["backbone.0.0.relative_pos"] = np.zeros((1, 4, 4), np.float32)
    method = Method.from_config(vcc_jax.get_config("vcc_net"), classes=2)
    shapes = method.variable_shapes()

    def load(content):
        return load_pretrained(
            shapes, fetch_pretrained(method.model, str(save_pth(content, tmp_path / "pvig.pth.tar")))
        )

    variables, record = load(published)
    params, statistics = variables["params"], variables["batch_stats"]
    assert [part["target"] for part in record] == ["classifier", "head", "generator/encoder"]
    for encoder in (params["classifier"], params["generator"]["encoder"]):
        assert (
            encoder["block4"]["expand"]["conv"]["kernel"][3, 5]
            == published["backbone.6.1.fc1.0.weight"][5, 3, 0, 0]
        )
        assert encoder["position"][1, 2, 3] == published["pos_embed"][0, 3, 1, 2]
    np.testing.assert_array_equal(
        statistics["classifier"]["down3"]["norm"]["mean"], published["backbone.12.conv.1.running_mean"]
    )
    np.testing.assert_array_equal(
        params["head"]["hidden1"]["norm"]["input_bias"], published["prediction.4.bias"]
    )

    del published["backbone.7.0.fc2.1.running_var"]
    published["stem.convs.0.weight"] = np.zeros((24, 3, 3, 3), np.float32)
    with pytest.raises(UserError, match=r"lacks backbone.7.0.fc2.1.running_var; it .* wrong shape for stem"):
        load(published)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_url_is_fetched_once_and_an_error_page_is_not_kept(server, tmp_path):
    file = tmp_path / "weights.pth"
    file.write_text("<html>Please log in</html>")
    with pytest.raises(UserError, match="neither a PyTorch checkpoint"):
        local_file(f"{server}/weights.pth")
    save_pth(SMALL, file)
    first = local_file(f"{server}/weights.pth")
    file.unlink()
    assert local_file(f"{server}/weights.pth") == first
    np.testing.assert_equal(read_tensors(first), SMALL)


def test_weights_that_cannot_be_had_stop_training_with_the_choices(server, tmp_path, capsys):
    assert (
        vcc_jax.get_config("vcc_net").pretrained
        == vcc_jax.get_config("vcc_net_released").pretrained
        == "imagenet"
    )
    code, _, err = vcc(
        capsys,
        "train",
        "vcc_net",
        "--data",
        EXAMPLE_DATA,
        "--out",
        tmp_path / "run",
        f"pretrained={server}/gone.pth",
    )
    assert code == 2 and "pretrained=PATH" in err and "pretrained=none" in err
    assert not (tmp_path / "run" / "config.json").exists()


def test_loading_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="more than tensors"):
        read_tensors(save_pth({"model": SMALL, "extra": Payload()}, tmp_path / "bad.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_files_that_pytorch_itself_wrote(zipped, tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed; `make bench` installs it")
    content = {f"module.{name}": torch.from_numpy(value) for name, value in SMALL.items()}
    torch.save(
        {"state_dict": content, "epoch": 3}, tmp_path / "file.pth", _use_new_zipfile_serialization=zipped
    )
    np.testing.assert_equal(read_tensors(tmp_path / "file.pth"), SMALL)
