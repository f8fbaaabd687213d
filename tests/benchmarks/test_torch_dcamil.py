import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support.bags import assert_same, batch_of, random_like

import vcc_jax
from vcc_jax.layers.context import Context
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.terms import bind_term
from vcc_jax.weights.transfer import fill, naming

torch = pytest.importorskip("torch", reason="the PyTorch baseline needs torch, which is optional")
pytest.importorskip("timm", reason="the PyTorch baseline needs timm, which is optional")

from benchmarks import torch_dcamil as baseline  # noqa: E402


def their_name(path):
    path = re.sub(
        r"^h(\d)(_attention|_)?/?", lambda m: f"branches/{int(m[1]) - 1}/{'' if m[2] else 'embed/'}", path
    )
    for index, layer in enumerate(["hidden0", "hidden1", "logits"]):
        path = path.replace(f"domain_net/{layer}", f"domain_net/{2 * index}")
    return naming("resnet18")(path)


def test_the_baseline_has_our_losses_gradients_and_statistics():
    config = vcc_jax.get_config("dcamil_dr", {"precision": "float64", "input.patch_size": 16})
    method = Method.from_config(config, classes=3, domains=4)
    torch.manual_seed(0)
    model = baseline.DCAMIL(3, 4).double()

    def as_ours(tensors):
        arrays = {name: x.numpy().copy() for name, x in tensors.items() if "num_batches" not in name}
        return fill(random_like(method.variable_shapes()), "", their_name, arrays, "the baseline")

    variables = as_ours(model.state_dict())
    images, labels = np.random.default_rng(0).normal(size=(2, 3, 16, 16, 3)), [2, 0]
    outputs = model(torch.from_numpy(images).permute(0, 1, 4, 2, 3), reversal=0.3)
    expected = baseline.loss_terms(outputs, torch.tensor(labels), torch.arange(2))
    baseline.total_loss(expected).backward()
    after = as_ours(model.state_dict() | {name: x.grad for name, x in model.named_parameters()})

    def loss(params, statistics, batch):
        context = Context(train=True, progress=0.3)
        outputs, changed = method.model.apply(
            {"params": params, "batch_stats": statistics}, batch, context, mutable=["batch_stats"]
        )
        terms = {
            name: bind_term(name, entry.to_dict())(outputs, batch) for name, entry in config.loss.items()
        }
        values = {name: term.total / term.count for name, term in terms.items()}
        return sum(config.loss[name].weight * value for name, value in values.items()), (values, changed)

    batch = batch_of(labels, np.ones((2, 3)), image=images, windows=np.zeros((2, 3, 3), int), full_bags=True)
    with method.numerics():
        differentiate = jax.jit(jax.grad(loss, has_aux=True))
        gradients, (values, changed) = differentiate(variables["params"], variables["batch_stats"], batch)
    assert_same(values, {name: value.item() for name, value in expected.items()})
    assert_same(flatten_dict({"params": gradients, **changed}), flatten_dict(after), 1e-7)


def test_the_steps_run_the_wrapped_model():
    calls = []

    def wrap(model):
        return lambda bags: calls.append(tuple(bags.shape)) or model(bags)

    step = baseline.make_train_step(2, size=32, patches=2, domains=3, wrap=wrap)
    assert step() > step()
    probabilities = baseline.make_predict_step(1, size=32, patches=2, wrap=wrap)()
    assert probabilities.sum().item() == pytest.approx(1)
    assert calls == [(2, 2, 3, 32, 32)] * 2 + [(1, 2, 3, 32, 32)]
