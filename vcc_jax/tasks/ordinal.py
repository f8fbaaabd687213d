"""Each case has one grade, and a prediction is the worse the further it is from that grade."""

from vcc_jax.scoring.metrics import METRICS
from vcc_jax.tasks.single_label import SingleLabel


class Ordinal(SingleLabel):
    """`classes` run from the lowest grade to the highest. The model is the same as for classes without order."""

    kind = "ordinal"
    default_metric = "kappa"
    metric_names = ("kappa", *METRICS)
    is_ordered = True
