"""Both latent models with their default settings, and what they offer beyond a fit."""

import numpy as np
import pandas as pd
import pytest
from kernels_reference import cosines, dense_covariance, ragged
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from neurobasis.kernels import (
    Gaussian,
    Matern32,
    Prior,
    Response,
    SharedResponseGP,
    SharedResponseModel,
    TimeSeries,
    compare_models,
    filter_drive,
    make_multimodal_data,
)
from neurobasis.kernels._math.latent.groups import sample_depths, whitened, whitening_filters
from neurobasis.kernels._math.latent.scan import Scan

ANY = {"slow": Response(Gaussian())}
HELD = {"slow": Response(Gaussian(1.5, 4), estimate=False)}
BOTH = pytest.mark.parametrize("kind", [SharedResponseModel, SharedResponseGP])


def simulate(lag=5, seed=0, **settings):
    return make_multimodal_data({"slow": Gaussian(1.5, lag)}, random_state=seed, **settings)


def changed(data, change):
    """Apply change(modality, values, times) to every stream."""
    return {
        p: {m: TimeSeries(change(m, s.values, s.times), s.times) for m, s in own.items()}
        for p, own in data.items()
    }


def in_runs(data, length=60):
    def cut(series, run):
        kept = series.times // length == run
        return TimeSeries(series.values[kept], series.times[kept])

    return {
        p: {run: {m: cut(s, run) for m, s in own.items()} for run in range(2)}
        for p, own in data.items()
    }


def limits(model, name, level=0.95):
    return model.summary(level).set_index("parameter").loc[name, ["lower", "upper"]].tolist()


@BOTH
@pytest.mark.parametrize("n_factors", [1, 3])
def test_the_simplest_call_is_right_in_any_units(kind, n_factors):
    data = changed(simulate(n_factors=n_factors, duration=240), lambda m, x, t: 900 + 40 * x)
    model = kind(responses=ANY).fit(data)
    assert model.n_factors_ == n_factors == max(model.log_evidence_, key=model.log_evidence_.get)
    assert_allclose(list(model.kernels_["slow"].parameters.values()), [1.5, 5], atol=0.15)


@pytest.mark.parametrize("n_features", [1, 2])
def test_participants_with_fewer_features_than_factors_add_no_factors(n_features):
    data = simulate(n_factors=3, n_features=n_features, n_participants=8 // n_features)
    assert SharedResponseModel(responses=ANY).fit(data).n_factors_ == 3


@pytest.mark.parametrize("guess", [1, 2, 5])
def test_the_number_of_factors_does_not_depend_on_the_first_guess(guess, monkeypatch):
    monkeypatch.setattr(Scan, "n_factors", lambda _: guess)
    model = SharedResponseModel(responses=ANY).fit(simulate(n_factors=2, n_features=8))
    assert model.n_factors_ == 2
    assert {1, 2, 3, guess} <= set(model.log_evidence_)


@pytest.mark.parametrize("width", [0.5, 1.5])
def test_coarse_nodes_give_the_response_of_fine_ones(width):
    data = make_multimodal_data({"slow": Gaussian(width, 4)}, n_features=30, random_state=1)
    coarse = SharedResponseModel(1, responses=ANY).fit(data).kernels_["slow"]
    fine = SharedResponseGP(1, responses=ANY).fit(data).kernels_["slow"]
    assert (coarse.width, coarse.lag) == pytest.approx((fine.width, fine.lag), rel=0.01)


@BOTH
def test_surplus_factors_leave_the_response_as_it_is(kind):
    data = simulate(duration=80)
    one, four = (kind(K, responses=ANY).fit(data) for K in (1, 4))
    assert four.kernels_["slow"].width == pytest.approx(one.kernels_["slow"].width, abs=0.01)
    assert four.loadings_["p1"]["slow"].shape == (5, 4)


def test_a_prior_sets_its_own_range():
    model = SharedResponseGP(1, responses=ANY, priors={"slow": {"lag": Prior.uniform(-40, 8)}})
    assert model.fit(simulate(-33, duration=150)).kernels_["slow"].lag == pytest.approx(
        -33, abs=0.3
    )


def test_whitening_undoes_an_autoregression():
    filters = whitening_filters(np.arctanh([0.8, -0.4]))[0]
    correlations = [1, 0.8]
    for _ in range(4):
        correlations.append(0.8 * 1.4 * correlations[-1] - 0.4 * correlations[-2])
    depths = sample_depths(np.arange(6.0), np.ones((6, 1), bool), 2)[:, 0]
    A = whitened(filters[depths], np.eye(6))
    assert_allclose(A @ toeplitz(correlations) @ A.T, np.eye(6), atol=1e-12)
    seen = np.array([[1, 1, 0, 1, 1, 1, 1]], bool).T
    assert sample_depths(np.r_[0:6, 9.0], seen, 2)[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(("solver", "tolerance"), [("grouped", 1e-6), ("banded", 0.15)])
def test_coloured_noise_with_masks_equals_one_dense_gaussian(solver, tolerance):
    data = {p: runs["a"] for p, runs in ragged(K=1).items()}
    data = {
        p: {
            m: TimeSeries(
                s.values + np.sin(s.times / 2 + np.arange(s.mask.shape[1])[:, None]).T,
                s.times,
                s.mask,
            )
            for m, s in own.items()
        }
        for p, own in data.items()
    }
    model = SharedResponseGP(
        1,
        responses=HELD,
        noise=Prior.uniform(0, 9),
        noise_order=1,
        length_scale=3,
        loading_sd=1,
        offset_sd=1,
        solver=solver,
    ).fit(data)
    assert model.noise_autocorrelation_["fast"][0] > 0.3

    # List the entries. Each unbroken stretch of a feature has noise of its own.
    entries, W, residuals, stretches, places, variances, colours = ([] for _ in range(7))
    priors = np.log(2) - 4 * np.log(9)
    for p, own in data.items():
        for m, series in own.items():
            priors += stats.norm.logpdf([model.loadings_[p][m][:, 0], model.offsets_[p][m]]).sum()
            gaps = np.r_[0, np.diff(series.times) > 1.5 * np.median(np.diff(series.times))]
            for i, f in np.argwhere(series.mask):
                entries.append((model.kernels_[m], series.times[i]))
                W.append(model.loadings_[p][m][f, 0])
                residuals.append(series.values[i, f] - model.offsets_[p][m][f])
                stretches.append(f"{p} {m} {f} {(~series.mask[:i, f]).sum()} {gaps[: i + 1].sum()}")
                places.append(i)
                variances.append(model.noise_[p][m])
                colours.append(model.noise_autocorrelation_[m][0])
    together = np.array(stretches)[:, None] == np.array(stretches)
    noise = together * np.power(colours, np.abs(np.subtract.outer(places, places))) * variances
    C = dense_covariance(Matern32(3), entries, entries) * np.outer(W, W) + noise
    expected = -stats.multivariate_normal(cov=C).logpdf(residuals) - priors
    assert model.objective_ == pytest.approx(expected, abs=tolerance)


def test_coloured_noise_is_estimated_and_makes_no_factor():
    rng = np.random.default_rng(0)

    def add_noise(modality, values, times):
        return values + lfilter([0.3], [1, -0.8], rng.standard_normal(values.shape), axis=0)

    data = changed(simulate(noise=0), add_noise)
    model = SharedResponseGP(responses=ANY).fit(data)
    assert model.n_factors_ == 1
    assert_allclose(model.noise_autocorrelation_["fast"], [0.8, 0], atol=0.06)
    assert model.noise_["p1"]["fast"].mean() == pytest.approx(0.09 / 0.36, rel=0.2)


@BOTH
@pytest.mark.parametrize("other", ["latent", "many features", "noise", "one factor for both"])
def test_a_modality_that_shares_nothing_gets_no_confident_lag(kind, other):
    data, apart = simulate(seed=11), simulate(seed=100, n_features=100 if "many" in other else 5)
    if other == "noise":
        rng = np.random.default_rng(0)
        apart = changed(apart, lambda modality, values, times: rng.normal(size=values.shape))
    mixed = {p: {"fast": data[p]["fast"], "slow": apart[p]["slow"]} for p in data}
    with pytest.warns(UserWarning, match="may share no signal|on a bound") as caught:
        model = kind(1 if "one" in other else None, responses=ANY).fit(mixed)
    assert any("['slow'] may share no signal" in str(each.message) for each in caught)
    if kind is SharedResponseGP:
        rows = model.summary().query("modality == 'slow' and parameter != 'width'")
        assert rows.lower.max() < -20 < 20 < rows.upper.min()


def test_one_persons_breathing_has_no_lag_to_anothers_bold(recordings):
    physiology = pd.read_csv(recordings / "picture_viewing_physiology.csv")
    breathing = physiology.groupby(physiology.index // 50).mean()
    bold = pd.read_csv(recordings / "mt_event_related_bold.csv").bold.to_numpy()
    data = {
        "fast": TimeSeries(breathing.respiration, breathing.time),
        "slow": TimeSeries(bold[:600].reshape(8, 75).T, 2.0 * np.arange(75)),
    }
    with pytest.warns(UserWarning, match="may share no signal|on a bound"):
        model = SharedResponseGP(2, responses=ANY).fit({"p": data})
    lower, upper = limits(model, "lag")
    assert lower < -20 < 20 < upper


def test_noiseless_breathing_gives_its_lag_on_nodes_that_are_affordable(recordings):
    physiology = pd.read_csv(recordings / "picture_viewing_physiology.csv")
    means = physiology.groupby(physiology.index // 10).mean()
    breathing = TimeSeries(stats.zscore(means.respiration), means.time)
    bold = pd.read_csv(recordings / "mt_event_related_bold.csv").bold.to_numpy()
    times = 2.0 * np.arange(75)
    added = filter_drive(Gaussian(1.5, 5), breathing, times)
    slow = TimeSeries(stats.zscore(bold[600:1200].reshape(8, 75).T) + added / added.std(), times)
    with pytest.warns(UserWarning, match="too nearly noiseless"):
        model = SharedResponseGP(1, responses=ANY).fit({"p": {"fast": breathing, "slow": slow}})
    assert_allclose([model.kernels_["slow"].lag, model.kernels_["slow"].width], [5, 1.5], atol=0.2)
    assert len(model.latents_.times) < 2000  # ever finer nodes would take minutes


def test_intervals_admit_a_second_peak():
    # A nearly periodic latent, as breathing is, makes lags half a period apart look alike.
    rng = np.random.default_rng(0)
    times = np.arange(0, 100, 1.0)

    def stream(lag):
        wave = np.sin(2 * np.pi * (times - lag) / 16)
        return TimeSeries(np.outer(wave, [1, -1, 2]) + rng.normal(0, 0.5, (100, 3)), times)

    responses = {"slow": Response.lag_only(Gaussian(), bounds={"lag": (-2, 14)})}
    with pytest.warns(UserWarning, match="also allow slow.lag"):
        model = SharedResponseGP(1, responses=responses).fit(
            {"p": {"fast": stream(0), "slow": stream(2)}}
        )
    lower, upper = limits(model, "lag", 0.999)
    assert lower < 2 < 10 < upper
    assert model.standard_errors_["slow"]["lag"] < 0.3


@pytest.mark.filterwarnings("ignore::neurobasis.kernels.BoundWarning")
def test_an_interval_stays_within_its_domain():
    data = make_multimodal_data({"slow": Gaussian(0.3, 3)}, noise=1.5, random_state=0)
    lower, upper = limits(SharedResponseGP(1, responses=ANY).fit(data), "width")
    assert 0 < lower < 0.3 < upper < 3


def test_runs_may_have_baselines_of_their_own():
    rng = np.random.default_rng(0)
    data = simulate(duration=119)
    moved = changed(data, lambda m, x, t: x + np.outer(t >= 60, rng.normal(0, 20, x.shape[1])))
    plain, shifted = (SharedResponseGP(responses=ANY).fit(in_runs(d)) for d in (data, moved))
    assert (plain.run_baselines_, shifted.run_baselines_, shifted.n_factors_) == (False, True, 1)
    assert shifted.kernels_["slow"].lag == pytest.approx(plain.kernels_["slow"].lag, abs=0.01)
    assert shifted.score(in_runs(moved)) == pytest.approx(plain.score(in_runs(data)), abs=0.02)


@BOTH
def test_a_constant_feature_costs_only_itself(kind):
    data = simulate()
    flat = changed(data, lambda m, x, t: np.c_[x, np.full(len(x), 7.1)])
    with pytest.warns(UserWarning, match="Constant features"):
        model = kind(responses=ANY).fit(flat)
    expected = kind(responses=ANY).fit(data)
    assert model.kernels_["slow"].lag == pytest.approx(expected.kernels_["slow"].lag, abs=0.005)
    explained = model.explained_variance_["p1"]["slow"]
    assert np.isnan(explained).tolist() == [False] * 5 + [True]
    assert_allclose(model.predict(flat, "slow")["p1"]["slow"].values[:, -1], 7.1)
    assert model.score(flat) == pytest.approx(expected.score(data), abs=0.02)


@pytest.mark.parametrize("pooling", ["none", "partial"])
def test_the_gaussian_process_gives_each_participant_a_response(pooling):
    truth = [2.5, 4, 5.5]
    responses = {"slow": Response.lag_only(Gaussian(1.5), pooling=pooling)}
    model = SharedResponseGP(1, responses=responses).fit(cosines(features=12, lags=truth))
    lags = model.summary(0.999).query("parameter == 'lag'").set_index("participant")
    own = lags.loc[["p0", "p1", "p2"]]
    assert ((own.lower < truth) & (truth < own.upper) & (own.upper - own.lower < 1.5)).all()
    if pooling == "partial":
        expected = stats.ttest_1samp(own.estimate, 0).confidence_interval()
        assert model.summary().query("parameter == 'lag'").iloc[0].upper == pytest.approx(
            expected.high, abs=0.1
        )
    else:
        assert model.kernels_["slow"] is None


def test_draws_have_the_posteriors_moments_and_are_joint():
    data = simulate(4, n_factors=2, duration=40, noise=1.5)
    model = SharedResponseGP(2, responses=HELD).fit(data)
    times = [20.3, 7, 20, 99]
    latent = model.infer_latent(data, times)
    draws = model.sample_latent(data, 4000, times, random_state=0)
    assert draws.shape == (4000, 4, 2)
    assert_allclose(draws.mean(axis=0), latent.values, atol=0.05)
    assert_allclose(draws.var(axis=0), latent.variance, rtol=0.1)
    assert np.corrcoef(draws[:, 0, 0], draws[:, 2, 0])[0, 1] > 0.8
    assert_allclose(model.sample_latent(data, 4000, times, random_state=0), draws)


@pytest.mark.parametrize(
    "model",
    [
        SharedResponseModel(2, latent_dt=1, responses=HELD),
        SharedResponseGP(2, responses=HELD, solver="banded"),
        SharedResponseGP(2, responses=HELD),
    ],
)
def test_leaving_a_participant_out_equals_never_giving_them(model):
    data = simulate(4, n_participants=4, n_factors=2, duration=30)
    late = data["p2"]["fast"]
    data["p2"]["fast"] = TimeSeries(late.values[1:-1], late.times[1:-1] + 0.1)
    found = model.fit(data).predict(data, "slow", "across")
    for name, own in data.items():
        others = {p: {"fast": data[p]["fast"]} for p in data if p != name}
        expected = model.predict(others, {name: "slow"}, "across", own["slow"].times)[name]["slow"]
        assert_allclose(found[name]["slow"].values, expected.values, atol=1e-8)


@BOTH
def test_score_is_the_r2_of_predictions_and_explained_variance_that_of_the_fit(kind):
    data = simulate(4)
    model = kind(1, responses=HELD).fit(data)
    r2 = []
    for m in ("fast", "slow"):
        for p, own in model.predict(data, m, "both").items():
            r2.append(1 - np.var(data[p][m].values - own[m].values, 0) / data[p][m].values.var(0))
    assert model.score(data) == pytest.approx(np.mean(r2))
    expected = 1 - 0.25 / data["p1"]["slow"].values.var(axis=0)
    assert_allclose(model.explained_variance_["p1"]["slow"], expected, atol=0.15)
    assert 0.3 < model.score({p: {"fast": own["fast"]} for p, own in data.items()}) < 1
    with pytest.raises(ValueError, match="two streams"):
        model.score({"p1": {"fast": data["p1"]["fast"]}})


def test_leaving_runs_out_prefers_the_true_model():
    data = in_runs(simulate(4, n_factors=2, duration=119))
    models = {
        "no response": SharedResponseGP(2),
        "one factor": SharedResponseGP(1, responses=HELD),
        "true": SharedResponseGP(2, responses=HELD),
    }
    table = compare_models(models, data)
    assert table.idxmax(axis=1).to_dict() == {0: "true", 1: "true"}
    with pytest.raises(ValueError, match="two runs"):
        compare_models(models, simulate())
    del data["p1"][0]["fast"]
    with pytest.raises(ValueError, match="only run"):
        compare_models(models, data)
