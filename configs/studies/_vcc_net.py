"""What the studies of the VCC-Net paper share."""

SEEDS = (0, 1, 2)
AS_PUBLISHED = {"train.calibrate": False, "train.operating_point": "most_probable"}
NO_GENERATOR = {"model.generator": "none", "loss.soft": None, "loss.hard": None, "loss.aux": None}
VIG_ALONE = NO_GENERATOR | {"model.attention": "none", "loss.align": None}

Percentages = tuple[float, ...]


def printed(
    siim: Percentages = (), egd: Percentages = (), tb: Percentages = ()
) -> dict[str, dict[str, float]]:
    """The paper's accuracy, AUC and weighted F1 on each data set, as far as it gives them."""
    metrics = ("accuracy", "auc", "f1_weighted")
    return {
        name: {metric: round(figure / 100, 4) for metric, figure in zip(metrics, figures, strict=False)}
        for name, figures in {"SIIM-ACR": siim, "EGD-CXR": egd, "TB-Mouse": tb}.items()
        if figures
    }
