"""Writes tests/golden/timm.npz. Needs torch, timm and huggingface.co: PYTHONPATH=tests python THIS_FILE."""

import json

import numpy as np
import timm
import torch
from support.timm_reference import NETWORKS, STORED, sample, seeded_image, seeded_tensors

UNUSED = ("pre_logits.", "head.", "fc.", "classifier.")


def outputs_of(name, model, image):
    """What our backbone of that name returns, channels last."""
    if name == "vit":
        last, (entering,) = model.forward_intermediates(image, [10], output_fmt="NCHW")
        return [last[:, 0], entering.permute(0, 2, 3, 1)]
    if name == "vgg16":
        maps = [model.features[:stop](image) for stop in (5, 10, 17, 24, 31)]
    else:
        last, maps = model.forward_intermediates(image)
        maps[-1] = last.permute(0, 3, 1, 2) if name == "swin" else last
    return [values.permute(0, 2, 3, 1) for values in maps]


@torch.no_grad()
def main():
    stored = {}
    for name, (theirs, size) in NETWORKS.items():
        model = timm.create_model(theirs).eval()
        shapes = {
            key: list(value.shape) for key, value in model.state_dict().items() if not key.startswith(UNUSED)
        }
        model.load_state_dict(
            {key: torch.tensor(value) for key, value in seeded_tensors(shapes).items()}, False
        )
        image = torch.tensor(seeded_image(size)).permute(0, 3, 1, 2)
        stored[name] = np.stack([sample(values) for values in outputs_of(name, model, image)])
        stored[f"{name}_shapes"] = json.dumps(shapes).encode()
    model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    image = torch.tensor(seeded_image(NETWORKS["resnet18"][1])).permute(0, 3, 1, 2)
    stored["resnet18_imagenet"] = np.stack(
        [sample(values) for values in outputs_of("resnet18", model, image)]
    )
    np.savez_compressed(STORED, **stored)


if __name__ == "__main__":
    main()
