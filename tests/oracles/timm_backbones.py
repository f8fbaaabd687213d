"""Writes tests/golden/timm.npz. Needs torch, timm and huggingface.co: PYTHONPATH=tests python THIS_FILE."""

import json

import numpy as np
import timm
import torch
from support.timm_reference import DOWNLOADED, NETWORKS, STORED, sample, seeded_image, seeded_tensors

UNUSED = ("pre_logits.", "head.", "fc.", "classifier.")


def outputs_of(name, model, image):
    """What our backbone of that name returns, channels last."""
    if name == "vit":
        last, (entering,) = model.forward_intermediates(image, [10], output_fmt="NCHW")
        return [last[:, 0], entering.permute(0, 2, 3, 1)]
    if name.startswith("dinov2"):
        return [model.forward_features(image)[:, 1:]]
    if name.startswith("vgg"):
        pools = [place for place, layer in enumerate(model.features) if isinstance(layer, torch.nn.MaxPool2d)]
        maps = [model.features[: place + 1](image) for place in pools]
    else:
        last, maps = model.forward_intermediates(image)
        maps[-1] = last.permute(0, 3, 1, 2) if name == "swin_t" else last
    return [values.permute(0, 2, 3, 1) for values in maps]


def create(name, theirs, pretrained):
    options = {"dynamic_img_size": True} if name.startswith("dinov2") else {}
    return timm.create_model(theirs, pretrained=pretrained, **options).eval()


@torch.no_grad()
def samples_of(name, model):
    image = torch.tensor(seeded_image(NETWORKS[name][1])).permute(0, 3, 1, 2)
    return np.stack([sample(values) for values in outputs_of(name, model, image)])


def main():
    stored = {}
    for name, (theirs, _) in NETWORKS.items():
        model = create(name, theirs, pretrained=False)
        shapes = {
            key: list(value.shape) for key, value in model.state_dict().items() if not key.startswith(UNUSED)
        }
        model.load_state_dict(
            {key: torch.tensor(value) for key, value in seeded_tensors(shapes).items()}, False
        )
        stored[name] = samples_of(name, model)
        stored[f"{name}_shapes"] = json.dumps(shapes).encode()
    for name, theirs in DOWNLOADED.items():
        stored[f"{name}_downloaded"] = samples_of(name, create(name, theirs, pretrained=True))
    np.savez_compressed(STORED, **stored)


if __name__ == "__main__":
    main()
