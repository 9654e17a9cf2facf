"""The tuning constants of the fit to a known input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Each constant with its reason. Gains are in log likelihood."""

    # The search.
    #: Random shapes tried for each free parameter, as the scan covers the lag alone.
    draws_per_parameter: int = 8
    #: Responses are close if they differ by this share in each parameter, or of their width in lag.
    close: float = 0.05
    #: The gain that is too small to pursue: for a rival start, and for the estimate.
    rough_gain: float = 1e-3
    final_gain: float = 1e-7
    #: Averaging samples for the search pays if it leaves at most this share of at least this many.
    most_kept: float = 0.4
    fewest_averaged: int = 3000
    #: Where there would be more bins than this, they grow, up to a third of a response's width.
    enough_bins: int = 6000
    #: Keeps the sparse normal equations, scaled to a unit diagonal, from being singular.
    sparse_ridge: float = 1e-11
    #: Events repeat where their regressors correlate this well with themselves, shifted. That is
    #: judged on at most so many values.
    repeats: float = 0.8
    period_samples: int = 4000

    # The drift.
    #: The degrees to choose from, and the samples of a run that each degree needs.
    degrees: tuple[int, ...] = (1, 3, 6, 12, 24, 48)
    samples_per_degree: int = 10
    #: A higher degree must lower an amplitude's variance by more than this factor, which moderate
    #: autoregressive noise does not bring about, and leave this share of the regressors' variance.
    drift_gain: float = 1.5
    least_kept: float = 0.5
    #: So many of a long recording's samples tell a ratio of variances to within 5%.
    enough_for_drift: int = 4000
    #: A nuisance term is redundant if the others leave less than this share of its square.
    least_nuisance: float = 1e-13
    #: A channel is flat if drift leaves less than this share of its square.
    flat: float = 1e-24

    # The noise.
    #: BIC chooses among autoregressive orders up to this, with so many samples for each.
    highest_order: int = 30
    samples_per_order: int = 20
    #: The share of a stretch that is tapered at either end. Half as much leaks into stop bands.
    tapered: float = 0.1
    #: A first autocorrelation above this changes variances by 6%, so it is kept whatever BIC says.
    least_correlation: float = 0.03
    #: The most rounds of noise and response in turn, and of adding back absorbed noise. The latter
    #: takes one for each such share of the degrees of freedom that the fit has used.
    most_rounds: int = 10
    absorbed_per_round: float = 0.025
    #: The noise has settled when its coefficients move by this share of their sampling variance.
    settled: float = 1.0
    #: Probes of what a fit absorbs: at most so many, and fewer if they would hold more than so many
    #: values, as a long recording loses little to the fit.
    most_probes: int = 16
    probed_values: int = 20_000
    #: The bands of frequency in which absorbed noise is added back.
    bands: int = 32

    # A free form.
    #: The bands of frequency for its errors, and finer ones that stand for a long recording's.
    error_bands: int = 64
    fine_bands: int = 1024
    #: Regressors count as shifted copies if runs are this many times longer than the lags.
    long_run: int = 20
    #: Draws from the posterior, which give the measures' standard errors to within 5%.
    posterior_draws: int = 200
    #: The prior's time scale is the best of so many, on so many of the channels.
    length_scales: int = 12
    deciding_channels: int = 8
    #: The prior's size follows the responses along the lags: in so many rounds, blurred over this
    #: share of the lags, and with this share of the mean variance added, for the tails.
    envelope_rounds: int = 3
    envelope_blur: float = 1 / 12
    least_envelope: float = 0.05
    #: The noise's variance is at least this share of a channel's sum of squares, so that rounding
    #: does not swamp the prior. No error is then under a few millionths of the response.
    least_noise: float = 1e-11
    #: The recording is read in spans of so many samples, which fit the cache and keep BLAS busy.
    span: int = 1024
    #: So many samples, in evenly spread stretches of so many, tell the noise's colour well enough
    #: for errors within 5%.
    noise_samples: int = 32_768
    noise_stretch: int = 4096
    #: One channel shows a response if its log evidence reaches this: odds of 20 to 1.
    least_evidence: float = 3.0
    #: A run or window is one trial if it is shorter than this many times the range of lags.
    longest_trial: float = 2.0

    # Maps.
    #: The basis of a family leaves out directions that are this many times weaker than its first,
    #: and is sampled on at most so many lags.
    basis_error: float = 1e-3
    most_lags: int = 2000
    #: In single precision, a regressor is redundant if others leave less than this of its square.
    least_independent: float = 1e-5
    #: Without bounds, a response may be this many times narrower or wider than its start.
    most_stretch: float = 4.0
    #: Between the nodes of a table, in the logarithm of a parameter.
    table_step: float = 0.12
    #: Channels are whitened in groups: so many that their partial autocorrelations, in Fisher's z,
    #: are off by this root mean square, but at most so many.
    noise_error: float = 0.012
    most_groups: int = 512
    #: A response is finished under its channel's own noise if that is further than this from its
    #: group's: in the first partial autocorrelation, or in the later ones, which bend the spectrum
    #: more where a response lies. Estimates then stay within 0.1 standard errors of single fits.
    own_first_order: float = 0.015
    own_later_orders: float = 0.01
    #: Draws of noise that tell how far the scan raises a p-value, to within about 12%.
    null_draws: int = 4000
    #: A step that promises less than this gain, which is 0.045 standard errors, is the last. There
    #: are at most so many.
    voxel_gain: float = 0.001
    most_steps: int = 40
    #: The same where only the residuals are needed. A channel takes one step at most if least
    #: squares explains less of it than of this share of white noises.
    residual_gain: float = 0.03
    possible_response: float = 0.9

    # Whether to trust whitening.
    #: A stop band has this many times less noise power than the frequencies that carry the
    #: response, and may hold at most this share of the whitened response.
    stop_band: float = 300.0
    most_stopped: float = 0.05
    #: A baseline wanders if the residuals of least squares have this first autocorrelation.
    wandering: float = 0.9
    #: Two fits have found the same response if their signals correlate this well.
    same_response: float = 0.8
    #: A sum of squared normals exceeds ten times its mean with a probability of at most 0.2%.
    most_disagreement: float = 10.0
    #: Least squares that is within this gain of its optimum serves for that comparison.
    near_enough: float = 0.1

    # The standard errors.
    #: Trials are compared in at most so many stretches. More would cut through more responses.
    most_stretches: int = 32
    #: The other conditions count as so many further trials of a condition.
    borrowed_freedom: float = 8.0
    #: Maps compare the trials of a channel if one event's response reaches this many standard
    #: errors. Below, sizes that vary by half of their mean add under a quarter to a variance.
    visible_trial: float = 1.0
    #: The trials' scatter counts in full once it exceeds the noise's by so many standard errors.
    clear_excess: float = 2.0
    #: A residual is enlarged for its leverage by at most a factor of four.
    most_leverage: float = 0.75
    #: Bounds the memory for the amplitudes' errors.
    values_at_once: int = 2**20
    #: Channels are worked through in blocks of so many values.
    values_in_cache: int = 2**16
    #: The covariance of amplitudes is kept for at most this many conditions.
    most_covaried: int = 200
    #: A profile is traced until the root of its deviance exceeds this, which is past the level of
    #: 99%; in at most so many steps each way, each found to within this gain.
    profile_reach: float = 2.8
    profile_steps: int = 8
    profile_gain: float = 0.02


TUNING = Tuning()
