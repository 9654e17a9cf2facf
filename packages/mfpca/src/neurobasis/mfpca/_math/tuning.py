"""The constants of both methods, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Values that no argument changes. Batch sizes, which alter no result, stay by their loops."""

    # The likelihood's basis and rank are generous, as the priors smooth and prune.
    #: Splines for each time of an average curve, and the power of the number of observations that
    #: resolves the mean of many short curves.
    splines_per_time: float = 0.75
    splines_exponent: float = 0.3
    least_splines: int = 15
    #: The cost grows with the cube of the splines of a channel, and of those of all channels.
    most_splines: int = 128
    most_coefficients: int = 512
    #: The basis is doubled, up to this size, while the remainder's finest process has more than
    #: this share of the error's variance.
    most_refined: int = 64
    unresolved: float = 0.5
    #: Any further components are held by the remainder.
    most_components: int = 20

    # Variational EM. The data are standardised, so variances are relative.
    #: The first precision of the mean's prior, which is vague.
    first_prior: float = 1e-2
    #: The first components see the curves as if the error had this share of their variance. It is
    #: low, as a component that is pruned early does not come back.
    first_noise: float = 0.01
    #: An error below this share of the variance is far below that guess.
    hidden_below: float = 1e-3
    #: With two levels, so is an error below this share of the first error.
    hidden_by_groups: float = 0.25
    #: Conjugate gradients stop at this share of their first gain, as the E step moves the goal.
    gradient_share: float = 0.05
    most_gradient_steps: int = 4
    #: A component goes once its squared size, in posterior standard deviations, falls below this.
    least_evidence: float = 1.0
    #: It is reported by default above this size, which components of pure noise seldom reach.
    proven_evidence: float = 40.0
    #: A fit ends when the bound gains less than this for each observation, or than these nats.
    tolerance: float = 1e-4
    least_nats: float = 0.05
    #: A fit that needs more steps is reported as not converged.
    max_steps: int = 600
    #: The least variance.
    floor: float = 1e-9
    #: MacKay's update of a component's scale counts this many further modes, so it stays finite.
    damping: float = 0.01
    #: The posterior ignores that the sample mean strays along the components. Unless the prior
    #: leaves room for this many times that variance, it would shrink a real mean along them.
    mean_room: int = 4
    #: The prior's variance is flat up to this many radians over the domain, and falls beyond it.
    corner_frequency: float = 2.0
    #: Beyond this many combinations of observed channels, independent errors are much cheaper.
    max_patterns: int = 128
    #: The share of the range by which splines continue beyond a default grid, for new curves.
    margin: float = 0.05

    #: Gaps in dense curves are bridged if they take this share of the time, and the evidence keeps
    #: this share of the components that it was offered.
    least_gaps: float = 0.005
    saturated: float = 0.75
    #: The most splines of the model that bridges them.
    bridge_splines: int = 64

    # Two levels.
    #: The least error variance. Rounding errors in a group's evidence grow with its inverse square.
    least_grouped_error: float = 1e-7
    #: The share of the other level's components that each starts with, and the steps of EM from it.
    first_lent: float = 0.05
    dividing_steps: int = 12
    #: Groups' components with this share of all the variance are always reported.
    reported_share: float = 0.03

    # The remainder.
    #: Its correlation lengths, which begin at this many splines and are even in logarithm.
    finest_length: float = 0.7
    n_lengths: int = 3
    #: Each process starts at this share of the error's variance. The steps are few on purpose: a
    #: variance that is too weak to prove would still be missing from the bands.
    first_remainder: float = 0.04
    remainder_steps: int = 10
    #: They end sooner once the processes are known to within this share.
    remainder_tolerance: float = 0.05
    growth: float = 1.5  # of a step that keeps its direction
    #: Each keeps at least this multiple of the error's variance, over the cubed number of curves.
    least_remainder: float = 60.0
    #: The mixture then counts as this many curves for each spline, in so many steps of EM. With
    #: half the weight, dense curves were predicted 1% worse; with no steps, growth curves 3% worse.
    prior_curves: float = 2.0
    shaping_steps: int = 3
    #: The most designs times squared factors that it is fitted to, and the least curves or groups.
    remainder_effort: float = 5e5
    least_remainder_units: int = 30
    #: The error's own correlation comes from the residuals of this many curves, and from the fitted
    #: error, which counts as so many residuals for each channel.
    correlation_curves: int = 100
    correlation_prior: float = 10.0
    #: Of many channels it keeps at least this many functions, and two for each value of a curve.
    least_width: int = 128

    # Errors whose size changes over time.
    #: The nodes of the broken line of their log SD; with four, a rise in the middle is missed.
    profile_nodes: int = 5
    profile_steps: int = 8
    #: The chance of the evidence for a first profile, if the errors are of one size.
    profile_chance: float = 1e-4
    #: A step must change the log SD of new measurements by this much, or intervals hardly notice.
    least_profile_step: float = 0.05
    #: A channel must differ this much from the others for the channels to have profiles of their
    #: own, which costs the correlation of their errors.
    least_profile_difference: float = 0.1
    #: The least SD, over the average one. Where it vanished, the fit would follow a few values.
    least_error_scale: float = 0.1
    #: A standardised error counts as at most this.
    largest_profile_error: float = 4.0

    # Gross errors.
    #: The limit, in robust SDs. Real errors have heavier tails than Gaussian ones, and a value that
    #: is merely unusual is news about its curve. The robust SD is at least this share of the SD.
    gross_limit: float = 9.0
    least_spread: float = 0.3
    #: The error's SD changes with the expected value if that is shown by so many standard errors.
    #: It is constant in this share of the values at either end.
    trend_evidence: float = 4.0
    far_share: float = 0.005
    #: Their Cauchy distribution's width, in SDs of the error, and their highest probability.
    gross_width: float = 10.0
    most_gross: float = 0.05
    #: The first round leaves out values this many robust SDs from their channel's median.
    gross_distance: float = 8.0
    #: A code is gross under the fit, and repeats. A common one could mislead the first fit, so it
    #: need only lie this many robust SDs out.
    least_repeats: int = 3
    common_repeats: int = 10
    common_share: float = 0.02
    suspect_distance: float = 3.0
    #: Either outnumbers all other values within this many robust SDs.
    code_gap: float = 0.1
    #: With this many values, a curve's own noise can be judged.
    long_curve: int = 20
    #: A median needs no more values than these, from at least so many curves.
    median_values: int = 50_000
    median_curves: int = 100
    #: The rounds end once the changed verdicts alter the squared errors by less than this share.
    settled: float = 0.05
    unsettled: float = 1.0  # Below this share, the next round continues from the last.
    most_rounds: int = 8
    most_screenings: int = 40
    #: A curve owns a component if Gaussian scores would give it such a share with this chance. Only
    #: components with this share of the variance count, and only among this many curves.
    owner_chance: float = 1e-4
    owned_component: float = 0.05
    least_for_owner: int = 8

    #: The least degrees of freedom of simultaneous bands; with fewer, the variance is infinite.
    least_band_df: float = 3.0

    #: The components by which bands of effects judge where a level was seldom observed.
    evidence_components: int = 40

    #: Fewer groups have too few splits for a permutation test to reach its level, and are rotated.
    least_permuted: int = 10

    # Components.
    #: An eigenvalue below this share of the first is rounding error.
    negligible: float = 1e-12
    #: A curve's covariance with a higher condition number leaves too few digits in its loss.
    condition_limit: float = 1e12

    # The smoother.
    #: What a window must hold: more than the 2 coefficients of a line, or the 3 of a plane.
    min_points: int = 3
    min_pairs: int = 6
    #: A window whose times have less variance than this, in bandwidths², has no slope.
    flat_window: float = 1e-11
    #: A negative eigenvalue within this share of the largest magnitude is rounding error.
    psd_tolerance: float = 1e-8
    #: The share of the variance that the default components explain.
    explained_share: float = 0.99
    #: The selector's default candidates, as shares of the grid's range, about evenly in logarithm.
    bandwidth_shares: tuple[float, ...] = (0.04, 0.07, 0.12, 0.2, 0.35, 0.6)


TUNING = Tuning()
