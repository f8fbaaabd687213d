"""Regenerates tests/golden/torchmil.npz: torchmil's AB-MIL, CLAM and DSMIL on seeded weights and bags.

Needs torch and torchmil 1.0.2. Weights are stored under our parameter paths.
"""

from pathlib import Path

import numpy as np
import torch
from torchmil.models import ABMIL, CLAM_SB, DSMIL

FEATURES, WIDTH, ATTENTION_WIDTH = 12, 10, 6
OUT = Path(__file__).parents[1] / "golden" / "torchmil.npz"


def arrays(layers):
    found = {}
    for path, layer in layers.items():
        layer = getattr(layer, "module", layer)
        found[f"params/{path}/kernel"] = layer.weight.T
        if layer.bias is not None:
            found[f"params/{path}/bias"] = layer.bias
    return found


def attention_model(network, gated, bags):
    embed = torch.nn.Sequential(torch.nn.Linear(FEATURES, WIDTH), torch.nn.ReLU())
    model = network((FEATURES,), ATTENTION_WIDTH, gated=gated, feat_ext=embed).double()
    logit, scores = model(bags, return_att=True)
    layers = {"embed": embed[0], "attention/hidden": model.pool.fc1, "attention/score": model.pool.fc2}
    layers |= {"logits": model.classifier} | ({"attention/gate": model.pool.fc_gated} if gated else {})
    return arrays(layers) | {"logit": logit, "weights": scores.softmax(1)}


def dual_stream(bags, labels):
    model = DSMIL((FEATURES,), ATTENTION_WIDTH, nonlinear_q=True).double()
    logit, weights = model(bags, return_att=True)
    bag_loss, instance_loss = model.compute_loss(labels, bags)[1].values()
    layers = {"instance": model.inst_classifier, "logits": model.bag_classifier}
    layers |= {"query0": model.q_nn[0], "query1": model.q_nn[2]}
    return arrays(layers) | {
        "logit": logit,
        "weights": weights[..., 0],
        "bag": bag_loss,
        "instance": instance_loss,
    }


def main():
    torch.manual_seed(0)
    bags, labels = 3 * torch.randn(3, 7, FEATURES, dtype=torch.float64), torch.tensor([1, 0, 1])
    models = {
        "inputs": {"bags": bags, "labels": labels},
        "ab_mil": attention_model(ABMIL, False, bags),
        "ab_mil_gated": attention_model(ABMIL, True, bags),
        "clam": attention_model(CLAM_SB, True, bags),
        "dsmil": dual_stream(bags, labels),
    }
    flat = {
        f"{name}/{key}": value.detach().numpy() for name, own in models.items() for key, value in own.items()
    }
    np.savez_compressed(OUT, **flat)


if __name__ == "__main__":
    main()
