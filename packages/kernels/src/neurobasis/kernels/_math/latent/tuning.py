"""The tuning constants of the latent models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Each constant with its reason."""

    # The scan of the lags.
    #: A lesser peak gets a start of its own if it reaches this share of the highest.
    rival_share: float = 0.4
    #: Each rival costs a whole descent.
    most_rivals: int = 3

    # The number of factors.
    #: The evidence chooses at most this many, as the cost is cubic in their number.
    most_factors: int = 10
    #: The search starts from one factor, unless the principal variances fall by this ratio.
    least_fall: float = 2.0
    #: One more must raise the log evidence by this: odds of 20 to 1.
    least_evidence: float = 3.0
    #: Candidates are fitted to this gain in log posterior, in at most this many steps.
    rough_gain: float = 0.02
    rough_steps: int = 60
    #: It is enough that the gain still promised is this share of the gap between two candidates.
    share_of_gap: float = 0.05
    #: With many features that gain is this much for each: a surplus factor costs about 0.1 each.
    gain_per_feature: float = 0.002

    #: The level of the tests that a modality shares a signal. It is strict because the search has
    #: picked the lag that suits chance best.
    sharing_level: float = 0.001
    #: Features see a factor if their squared loadings on it are this many times what noise gives.
    above_chance: float = 2.0

    # Intervals.
    #: Two ends of descents are one peak if no lag differs by this share of its response's width.
    distinct_lags: float = 0.25
    #: A peak this far below the best in log posterior is outside every interval up to 99.9%.
    most_deficit: float = 5.5
    #: A profile is followed to this many deviations, in steps of at most the range over this.
    profile_reach: float = 2.6
    profile_points: int = 8
    #: One that is within this share of Laplace's parabola at its first point is taken for it.
    parabola_error: float = 0.05
    #: Each point is fitted to this gain, which moves a 95% limit by about a quarter of 1%.
    profile_gain: float = 0.01

    # Noise and baselines.
    #: The regularised model's responses are fitted with noise of this order, and to this gain.
    noise_order: int = 2
    response_gain: float = 0.01
    #: The noise starts afresh after an interval this many times the usual one.
    longest_interval: float = 1.5
    #: The largest partial autocorrelation, short of a unit root.
    most_autocorrelation: float = 0.9999
    #: By default loadings and offsets have a prior this many times their feature's deviation:
    #: a tighter one would favour the responses that need the smallest loadings.
    vague_prior: float = 100.0
    #: By default the log of the noise's share of a feature's variance has this normal prior.
    log_noise_share: tuple[float, float] = (-1.0, 2.0)
    #: Baselines are taken to differ if their squared differences are this many times the noise's.
    baseline_ratio: float = 2.0

    # The Gaussian process.
    #: Below this share of the data's variance, rounding would decide the likelihood.
    least_noise: float = 1e-7
    #: The exact solver is cubic, and takes runs of up to this many times × factors.
    most_exact: int = 600
    #: It checks the banded solver on this many times × factors, from so many groups of a response.
    excerpt_size: int = 300
    excerpt_groups: int = 6
    #: The banded solver's error that is accepted, in standard deviations of the noise.
    banded_error: float = 0.05
    #: A fit that can afford no better than this warns, as it adds 4% to the noise's variance.
    harmful_error: float = 0.2
    #: Factors and peaks are sought with this many nodes in a length scale.
    first_nodes_per_length: int = 3
    #: Responses alone need this many in the length scale and in their own width, to be right to 2%.
    nodes_for_responses: int = 2
    #: Otherwise the fit is finished with this many, which are doubled as needed.
    nodes_per_length: int = 6
    #: It stops doubling at this many.
    most_nodes_per_length: int = 200
    #: A fit takes hundreds of solves, so each may take this many operations for each value of the
    #: data, or else this many in all: about 30 ms. Conditioning takes one solve, on finer nodes.
    work_per_value: float = 1e4
    least_work: float = 4e7
    finer_when_conditioning: float = 4.0
    #: The first search budgets for responses this many times wider than their start.
    room_to_widen: float = 5.0
    #: Its operators leave out entries below this share of a row's norm, which narrows the band.
    negligible_tail: float = 1e-5
    #: The exact posterior is evaluated at this many times at once, to bound memory.
    queries_at_once: int = 512

    # Conjugate gradients for the regularised latents.
    #: The squared error that is accepted, as a share of the solution's squared size.
    iteration_error: float = 1e-18
    #: A solve takes about 10 steps, and hundreds where different features are hidden for long.
    most_steps: int = 10_000
    #: The prior stiffens with frequency. The basis suits it where it has this share of its mean.
    prior_share: float = 0.03


TUNING = Tuning()
