"""The size of `dcamil_small`, for any bag preset."""

SMALL_BAG: dict[str, object] = {
    "pretrained": "none",
    "data.image_size": 192,
    "input.patch_size": 48,
    "model.backbone": "resnet10",
    "train.epochs": 6,
    "train.batch_size": 8,
    "train.optimizer": "adam",
    "train.learning_rate": 1e-3,
    "train.schedule": "cosine",
    "train.warmup_share": 0.05,
}
