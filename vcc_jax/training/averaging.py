"""`train.ema`: a moving average of the weights and batch statistics. It is kept outside the training step."""

import functools

import jax

from vcc_jax.runtime.method import Variables


@functools.partial(jax.jit, donate_argnums=0)
def _moved(average: Variables, variables: Variables, share: float) -> Variables:
    return jax.tree.map(lambda old, new: old + share * (new - old), average, variables)


def updated_average(average: Variables, variables: Variables, decay: float, steps: int) -> Variables:
    """The mean of the weights after each of `steps` steps, in which each counts `decay` times the next.

    The starting weights have no part in it, so a short run is not held back by them.
    """
    return _moved(average, variables, (1 - decay) / (1 - decay**steps))
