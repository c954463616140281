"""Scores agree with MedPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage
from sklearn.metrics import average_precision_score

from uda_nb.data.scan import Grid, Mask
from uda_nb.evaluation.metrics import score_case
from uda_nb.evaluation.precision import LEVELS, average_precision, count_levels


@given(st.integers(0, 2**16), st.tuples(*[st.floats(0.4, 8)] * 3), st.sampled_from("CF"))
def test_scores_equal_medpy(seed, spacing, order):
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 18, 14, 9)), (0.6, 2, 2, 1))
    first, second = (
        np.digitize(field, np.quantile(field, [0.6, 0.85])).astype(np.uint8, order) for field in fields
    )
    grid = Grid(first.shape, np.diag([*spacing, 1]))
    for label, row in enumerate(score_case(Mask(first, grid), Mask(second, grid), {1: "a", 2: "b"}), 1):
        pair = first == label, second == label
        assert row["dice"] == pytest.approx(binary.dc(*pair))
        assert row["assd_mm"] == pytest.approx(binary.assd(*pair, spacing))
        assert row["hd95_mm"] == pytest.approx(binary.hd95(*pair, spacing))
        assert row["tp"] / (row["tp"] + row["fp"]) == pytest.approx(binary.precision(*pair))


def test_a_miss_is_worse_than_any_guess():
    grid = Grid((10, 10, 10), np.eye(4))
    truth, far, nothing = np.zeros((3, *grid.shape), np.uint8)
    truth[0, 0, 0] = far[9, 9, 9] = 1
    [guess], [miss] = (
        score_case(Mask(labels, grid), Mask(truth, grid), {1: "a"}) for labels in (far, nothing)
    )
    assert miss["assd_mm"] > guess["assd_mm"] and miss["hd95_mm"] > guess["hd95_mm"]
    assert (miss["dice"], miss["missed"], guess["missed"]) == (0, True, False)


def test_a_structure_absent_from_both_is_right():
    empty = Mask(np.zeros((3, 3, 3), np.uint8), Grid((3, 3, 3), np.eye(4)))
    [row] = score_case(empty, empty, {1: "a"})
    assert (row["dice"], row["assd_mm"], row["missed"]) == (1, 0, False)


@given(st.integers(0, 2**16), st.sampled_from([4, 100, LEVELS - 1]))
def test_pooled_average_precision_equals_scikit_learn(seed, steps):
    random = np.random.default_rng(seed)
    probabilities = (random.beta(0.3, 1, (3, 400)) * steps).round().astype(np.float32) / steps  # with ties
    truth = random.random(probabilities.shape) < 0.05 + 0.7 * probabilities
    pooled = average_precision(sum(map(count_levels, probabilities, truth)))
    assert pooled == pytest.approx(average_precision_score(truth.ravel(), probabilities.ravel()), abs=1e-4)
