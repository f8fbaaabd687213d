import numpy as np
import pytest
from support.golden import golden_shapes, golden_state_dict, golden_values

torch = pytest.importorskip("torch", reason="the PyTorch baseline needs torch, which is optional")

from benchmarks import torch_vcc_net as baseline  # noqa: E402

GOLDEN = golden_values()


@pytest.fixture(scope="module")
def weights():
    return {name: torch.from_numpy(value) for name, value in golden_state_dict().items()}


@pytest.fixture
def model(weights):
    model = baseline.VCCNet(released=True).double()
    model.load_state_dict(weights)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return model


@pytest.fixture
def images():
    grey = (GOLDEN["images"] / 255 - 0.456) / 0.224 / 255
    return torch.from_numpy(grey)[:, None].repeat(1, 3, 1, 1)


def assert_golden(found, prefix):
    assert set(found) == {key for key in GOLDEN if key.startswith(prefix)} - {"train/grad_norms"}
    for key, value in found.items():
        np.testing.assert_allclose(value.detach(), GOLDEN[key], rtol=0, atol=1e-9, err_msg=key)


def test_prediction_matches_the_authors_model(model, images):
    assert [(name, tuple(x.shape)) for name, x in model.state_dict().items()] == list(golden_shapes().items())
    found = {}

    def record(layer, key, pick=lambda output: output[0].mean((1, 2))):
        layer.register_forward_hook(lambda _, __, output: found.update({f"eval/{key}": pick(output)}))

    for name, vig in (("generator", model.generator.Encoder), ("classifier", model.classifier)):
        record(vig.stem, f"{name}_stem")
        blocks = [layer for layer in vig.backbone if isinstance(layer, torch.nn.ModuleList)]
        for index, (_, feed_forward) in enumerate(blocks):
            record(feed_forward, f"{name}_block{index}")
    record(blocks[0][0], "neighbours_block0", lambda output: output[1][0, ::49])
    record(blocks[11][0], "neighbours_block11", lambda output: output[1][0])
    with torch.no_grad():
        outputs = model.eval()(images)
    found["eval/logits"], found["eval/aux_logits"] = outputs.logits, outputs.aux_logits
    found["eval/soft"], found["eval/hard"] = outputs.soft[:, 0, ::7, ::7], outputs.hard[:, 1, ::7, ::7]
    assert_golden(found, "eval/")

    del model.generator.output_seg_head, model.generator.upsample_1_seg, model.generator.output_cls_layer
    expected = torch.from_numpy(GOLDEN["eval/logits"][:1]).softmax(1)
    np.testing.assert_allclose(model.train().predict(images[:1]), expected, rtol=0, atol=1e-9)


def test_training_matches_the_authors_model(model, images):
    outputs = model(images)
    gaze, labels = torch.from_numpy(GOLDEN["attention"] / 255), torch.from_numpy(GOLDEN["labels"])
    terms = baseline.loss_terms(outputs, gaze, labels)
    total = baseline.total_loss(terms)
    total.backward()

    norm = model.classifier.pred2[4]
    found = {f"loss_{name}": term for name, term in terms.items()}
    found.update(loss_total=total, logits=outputs.logits)
    found.update(running_mean=norm.running_mean, running_var=norm.running_var)
    assert_golden({f"train/{key}": value for key, value in found.items()}, "train/")
    norms = {name: parameter.grad.norm().item() for name, parameter in model.named_parameters()}
    in_order = [norms.get(name, np.nan) for name in golden_shapes()]
    np.testing.assert_allclose(in_order, GOLDEN["train/grad_norms"], rtol=1e-6, atol=1e-9)


def test_the_papers_alignment_covers_every_block_and_trains_the_classifier():
    torch.manual_seed(0)
    classifier = baseline.Classifier(2)
    images, soft = torch.randn(2, 3, 64, 64), torch.rand(2, 1, 64, 64)
    soft[1] = 0
    _, alignments = classifier(images, soft, "all")
    assert [count.item() for _, count in alignments] == [1] * 12  # The flat map is left out.
    sum(total for total, _ in alignments).backward()
    gradient = classifier.stem.convs[0].weight.grad
    assert gradient.isfinite().all() and gradient.norm() > 0


def test_a_training_step_updates_the_weights():
    step = baseline.make_train_step(batch=2, size=64)
    losses = []
    for _ in range(2):
        torch.manual_seed(1)  # The same dropout, so only the weights differ.
        losses.append(step())
    assert np.isfinite(losses).all() and losses[0] != losses[1]
