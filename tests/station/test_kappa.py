import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats import inter_rater

from vcc_jax.scoring import intervals
from vcc_jax.station.kappa import UNREAD, Ratings


def noisy_readers(seed, images, readers, classes):
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=(images, 1))
    guesses = rng.integers(classes, size=(images, readers)) * rng.integers(2, size=readers)
    return np.where(rng.random((images, readers)) < 0.6, truth, guesses)


def kappa(chosen, classes, is_ordered=False):
    return Ratings(np.asarray(chosen), classes, is_ordered).kappa(np.arange(len(chosen)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("weights", [None, "quadratic"])
def test_two_readers_get_cohens_kappa(seed, weights):
    classes = 2 + seed
    chosen = noisy_readers(seed, 20, 2, classes)
    expected = cohen_kappa_score(*chosen.T, labels=range(classes), weights=weights)
    assert kappa(chosen, classes, bool(weights))["value"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_more_readers_get_fleiss_kappa(seed):
    chosen = noisy_readers(seed, 30, 3 + seed, 4)
    expected = inter_rater.fleiss_kappa(inter_rater.aggregate_raters(chosen)[0])
    assert kappa(chosen, 4)["value"] == pytest.approx(expected, abs=1e-12)
    # It does not matter which readers an image had.
    among_more = np.random.default_rng(seed).permuted(
        np.pad(chosen, ((0, 0), (0, 2)), constant_values=UNREAD), axis=1
    )
    assert kappa(among_more, 4)["value"] == pytest.approx(expected, abs=1e-12)


def test_fleiss_kappa_of_grades_is_cohens_over_all_ordered_pairs_of_answers():
    chosen = noisy_readers(0, 30, 3, 5)
    pairs = np.concatenate([chosen[:, [a, b]] for a in range(3) for b in range(3) if a != b])
    expected = cohen_kappa_score(*pairs.T, labels=range(5), weights="quadratic")
    assert kappa(chosen, 5, is_ordered=True)["value"] == pytest.approx(expected, abs=1e-12)


def test_the_interval_is_near_the_large_sample_one():
    chosen = noisy_readers(1, 400, 2, 3)
    expected = inter_rater.cohens_kappa(inter_rater.to_table(chosen)[0])
    ours = kappa(chosen, 3)
    assert [ours["low"], ours["high"]] == pytest.approx([expected.kappa_low, expected.kappa_upp], abs=0.01)


def test_perfect_agreement_is_not_certain_and_one_answer_has_no_kappa():
    few, many = (kappa([[0, 0], [1, 1]] * count, 2) for count in (3, 50))
    assert few["value"] == many["value"] == 1 and few["low"] < 0.5 < 0.9 < many["low"] < 1
    assert kappa([[1, 1, 1]] * 7, 2)["value"] is None


@pytest.mark.parametrize(("readers", "prevalence", "truth"), [(2, 0.03, 0.4), (2, 0.05, 0.1), (4, 0.05, 0.7)])
def test_the_interval_covers_the_kappa_of_a_rare_finding(readers, prevalence, truth, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 300)
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        # Two readers both see the image's state with the probability kappa, and otherwise one guesses.
        state, guess = rng.random((100, 1)) < prevalence, rng.random((100, readers)) < prevalence
        found = kappa(np.where(rng.random((100, readers)) < truth**0.5, state, guess).astype(int), 2)
        if found["value"] is not None:
            covered.append(found["low"] <= truth <= found["high"])
    assert len(covered) > 280 and np.mean(covered) >= 0.93
