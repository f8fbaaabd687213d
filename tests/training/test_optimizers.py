"""Optimisers of the user's, against the same Optax transformation used by hand."""

import functools

import jax
import numpy as np
import optax
import pytest

from vcc_jax import UserError
from vcc_jax.training.optimizers import OptimizerHyperparams, build_optimizer, initial_state

PARAMS = {"body/first/kernel": np.float32([1, -2]), "body/last/kernel": np.float32([3, 1])}
PARAMS["head/kernel"] = np.float32([2, 2])
GRADIENTS = {path: np.float32([0.5, -1]) * value for path, value in PARAMS.items()}
RATES = (0.1, 0.05, 0.02)


def descend(choice, **numbers):
    """The state passes through NumPy after each step, as it does in a checkpoint."""
    state, params = initial_state(choice, OptimizerHyperparams(RATES[0], 0.8, **numbers), PARAMS), PARAMS
    for rate in RATES:
        optimizer = build_optimizer(choice, OptimizerHyperparams(rate, 0.8, **numbers))
        updates, state = optimizer.update(GRADIENTS, jax.tree.map(np.asarray, state), params)
        params = optax.apply_updates(params, updates)
    return np.array(list(params.values()))


def by_hand(make):
    optimizer = make(lambda step: RATES[int(step)])
    state, params = optimizer.init(PARAMS), PARAMS
    for _ in RATES:
        updates, state = optimizer.update(GRADIENTS, state, params)
        params = optax.apply_updates(params, updates)
    return np.array(list(params.values()))


def with_l2(rate):
    return optax.chain(optax.add_decayed_weights(0.3), optax.adam(rate))


@pytest.mark.parametrize(
    ("choice", "numbers", "reference"),
    [
        (optax.adamw, {"weight_decay": 0.3}, functools.partial(optax.adamw, weight_decay=0.3)),
        (optax.adamw, {}, optax.adam),
        (optax.adam, {"weight_decay": 0.3}, with_l2),
        (optax.sgd, {}, functools.partial(optax.sgd, momentum=0.8)),
        ("sgd", {}, functools.partial(optax.sgd, momentum=0.8)),
        ("adamw", {"weight_decay": 0.3}, functools.partial(optax.adamw, b1=0.8, weight_decay=0.3)),
        (
            functools.partial(optax.adamw, weight_decay=0.2),
            {},
            lambda rate: optax.adamw(rate, weight_decay=0.2),
        ),
        (lambda step_size: optax.adagrad(step_size), {}, optax.adagrad),  # Its state starts from 0.1.
        (optax.inject_hyperparams(optax.adam), {}, optax.adam),  # Its state holds the rate.
        (functools.partial(optax.noisy_sgd, key=0), {}, functools.partial(optax.noisy_sgd, key=0)),
        (lambda: optax.adam(0.3), {"schedule_factor": 0.5}, lambda _: optax.adam(0.15)),
        (functools.partial(optax.adam, 0.3), {"schedule_factor": 0.5}, lambda _: optax.adam(0.15)),
    ],
)
def test_a_function_gets_the_numbers_that_it_names(choice, numbers, reference):
    np.testing.assert_allclose(descend(choice, **numbers), by_hand(reference), rtol=1e-5)


def test_the_innermost_rate_factor_holds():
    start = np.array(list(PARAMS.values()))
    moved = descend("adam", rate_factors={"body/last": 0.0, "body": 0.5}) - start
    np.testing.assert_allclose(moved, np.array([[0.5], [0], [1]]) * (descend("adam") - start), atol=1e-6)


def test_a_function_that_makes_no_transformation_is_refused():
    with pytest.raises(UserError, match="must return an Optax transformation, not a float"):
        descend(lambda learning_rate: learning_rate)
