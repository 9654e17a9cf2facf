import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import quad

from neurobasis.kernels import (
    BatemanSCR,
    DoubleGamma,
    Gamma,
    Gaussian,
    Identity,
    SampledKernel,
    TimeSeries,
    filter_drive,
    regressor,
)
from neurobasis.kernels._inputs.known import check_events
from neurobasis.kernels._math.regressors import EventDesign

KERNELS = [
    Gaussian(1.5, 4),
    Gamma(1, 2, 1),
    Gamma(1.3, 0.8),
    DoubleGamma(),
    BatemanSCR(0.05, 40, 0.5),
    SampledKernel([-1, 1.5, 4, 16], [1, 2, -1, 0.5]),
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(KERNELS), st.integers(1, 600), st.integers(0, 99))
def test_regressor_equals_the_sum_over_all_pairs(kernel, count, seed):
    rng = np.random.default_rng(seed)
    times, onsets = rng.uniform(0, 300, 300), rng.uniform(-20, 320, count)
    durations, amplitudes = rng.choice([0, 0.05, 7], count), rng.normal(size=count)
    lags = np.subtract.outer(times, onsets)
    boxes = kernel.integral(lags) - kernel.integral(lags - durations)
    expected = np.where(durations > 0, boxes, kernel.evaluate(lags)) @ amplitudes
    assert_allclose(regressor(kernel, times, onsets, durations, amplitudes), expected, atol=1e-10)


def test_the_curve_does_not_depend_on_the_sampling_interval():
    kernel = Gamma(3, 1.5, 1)
    for interval in (0.1, 0.5, 2.0):
        times = np.arange(0, 40, interval)
        values = regressor(kernel, times, [10.0])
        assert times[values.argmax()] == pytest.approx(14)
        assert_allclose(values, kernel.evaluate(times - 10), atol=1e-14)


def test_shifting_all_clocks_changes_nothing():
    times, onsets = np.cumsum(np.tile([0.5, 2, 1.25], 30)), np.array([3.0, 20.5, 77])
    expected = regressor(DoubleGamma(), times, onsets, 1)
    for shift in (-500, 1.7e9):
        assert_allclose(regressor(DoubleGamma(), times + shift, onsets + shift, 1), expected)


@pytest.mark.parametrize("duration", [0, 1e-4, 0.05])
def test_brief_and_dense_events_keep_their_mass(duration):
    kernel, times = Gaussian(1.5, 4), np.arange(0, 60, 0.5)
    mass = regressor(kernel, times, 20 + np.arange(200) * 1e-3, duration).sum() * 0.5
    assert mass == pytest.approx(200 * (duration or 1) * kernel.area, rel=1e-8)


def test_events_that_share_an_onset_or_an_end_add_up_and_return_to_zero():
    times, onsets, durations = np.arange(100.0), [10, 10, 14], [2, 6, 2]
    together = regressor(Gamma(), times, onsets, durations)
    apart = [regressor(Gamma(), times, [a], b) for a, b in zip(onsets, durations, strict=True)]
    assert_allclose(together, sum(apart), atol=1e-15)
    assert not together[41:].any()
    boxes = regressor(Identity(), times, onsets, durations)
    assert_allclose(boxes[9:18], [0, 2, 2, 1, 1, 2, 2, 0, 0])


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_filtered_drive_equals_quadrature(kernel):
    rng = np.random.default_rng(0)
    knots, z = np.sort(rng.uniform(0, 130, 14)), rng.normal(size=14)
    times, expected = [-30, 3.3, 110, 133, 400], []
    for t in times:
        cuts = np.unique(np.clip([*(t - knots), 1.5, 4, *kernel.support], *kernel.support))

        def product(u, t=t):
            return kernel.evaluate(u) * np.interp(t - u, knots, z, left=0, right=0)

        expected.append(
            sum(quad(product, a, b, epsabs=1e-11)[0] for a, b in itertools.pairwise(cuts))
        )
    assert_allclose(filter_drive(kernel, TimeSeries(z, knots), times)[:, 0], expected, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_even_drives_by_fft_equal_the_direct_sum(kernel):
    rng = np.random.default_rng(1)
    drive = TimeSeries(rng.normal(size=(1200, 2)), 7 + 0.1 * np.arange(1200))
    times = -20 + 0.25 * np.arange(1100)
    few = [filter_drive(kernel, drive, [t])[0] for t in times[::37]]
    assert_allclose(filter_drive(kernel, drive, times)[::37], few, atol=1e-9)


def test_hidden_samples_of_a_drive_are_bridged():
    values = np.array([[0, 0], [np.nan, 1], [2, 2], [3, 3.0]])
    found = filter_drive(Gamma(), TimeSeries(values, np.arange(4), np.isfinite(values)), [2, 5])
    assert_allclose(found[:, 0], found[:, 1])


def test_weights_for_nilearn_hold_the_area_without_a_delay():
    kernel = Gamma(3, 1.5)
    for t_r in (0.7, 3):
        weights = kernel(t_r, 50)
        assert weights.sum() == pytest.approx(kernel.area)
        assert weights @ np.arange(len(weights)) * t_r / 50 == pytest.approx(
            4.5 * kernel.area, rel=1e-6
        )
    assert kernel.__name__ == "gamma"
    with pytest.raises(ValueError, match="before lag 0"):
        Gaussian()(2.0)


def test_bad_events():
    with pytest.raises(ValueError, match="0 or more"):
        regressor(Gamma(), [1], [0], -1)
    with pytest.raises(ValueError, match="one per onset"):
        regressor(Gamma(), [1], [0, 1, 2], amplitudes=[1, 2])
    assert not regressor(Gamma(), [1, 2], []).any()


@pytest.mark.parametrize("duration", [0, 0.7])
@pytest.mark.parametrize("kernel", [Gamma(2.5, 0.8, 1), BatemanSCR(0.4, 3, 1)], ids=repr)
def test_a_large_design_and_its_derivatives_equal_direct_sums(kernel, duration):
    times, onsets = np.arange(15000) / 100, np.array([3.2171, 20.5033, 31.0087])
    events, names = check_events(onsets, duration, 1), tuple(kernel.parameters)
    found = EventDesign(times, events)(kernel, names)[..., 0]
    lags = times - onsets[:, None]
    if duration:
        direct = kernel.jet(lags, 1, names) - kernel.jet(lags - duration, 1, names)
    else:
        direct = kernel.jet(lags, 0, names)
    assert_allclose(found, direct.sum(axis=1), atol=1e-10)
