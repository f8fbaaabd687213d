"""A narrow, shallow VCC-Net at 128 px that trains from random weights in minutes on a CPU."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config(
        "vcc_net",
        {
            "pretrained": "none",
            "data.image_size": 128,
            "model.size": "nano",
            "model.head": (128,),
            "model.dropout": 0.2,
            "train.epochs": 30,
            "train.batch_size": 16,
            "train.learning_rate": 2e-3,
            "train.schedule": "cosine",
            "train.warmup_share": 0.05,
        },
    )
