"""VCC-Net with no generator, or a CNN, GNN or GNN + CNN one."""

from _vcc_net import AS_PUBLISHED, SEEDS, VIG_ALONE, printed

from vcc_jax import Study, Variant

ROWS = {
    "none": (VIG_ALONE, 83.20, 88.40),
    "CNN": ({"model.generator": "cnn"}, 85.60, 90.45),
    "GNN": ({"model.generator": "gnn"}, 87.20, 91.41),
    "GNN + CNN": ({}, 88.40, 92.41),
}


def get_study() -> Study:
    methods = {
        name: Variant("vcc_net", AS_PUBLISHED | overrides, published=printed(siim=(siim,), tb=(tb,)))
        for name, (overrides, siim, tb) in ROWS.items()
    }
    return Study(methods, seeds=SEEDS, baseline="GNN + CNN")
