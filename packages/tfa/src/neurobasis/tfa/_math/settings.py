"""What governs a fit: the user's checked settings, and the algorithms' tuning constants."""

from dataclasses import dataclass
from typing import Literal

Standardize = Literal["auto"] | bool


@dataclass(frozen=True)
class Settings:
    """The settings of one subject's fit; :class:`~neurobasis.tfa.TFA` describes them."""

    n_factors: int
    n_components: int
    kernel: str
    free: bool  # whether the maps take free shapes after the radial fit
    losses: tuple[str, ...]  # minimised one after the other
    standardize: Standardize
    ridge: bool  # whether the weights are penalised
    n_init: int
    width_bounds: tuple[float, float] | None
    subsample: tuple[float | None, float | None] | None
    exact: bool
    max_iter: int
    tol: float
    device: str | None
    capped: bool = True  # whether the ridge penalty stops at 1


@dataclass(frozen=True)
class GroupSettings:
    """The settings of a hierarchical fit; :class:`~neurobasis.tfa.HTFA` describes them."""

    subject: Settings
    template_update: str
    prior_strength: float | None  # None is chosen on held-out data
    max_rounds: int
    seed: int


@dataclass(frozen=True)
class Tuning:
    """Constants that trade time against the quality of a minimum, each with its reason."""

    # Products.
    #: Locations in a tile. A CPU's must stay in cache, so a long recording gets a quarter.
    cpu_tile: int = 2048
    gpu_tile: int = 32768
    long_recording: int = 512
    #: For fewer tiles, waking the threads costs more than they save.
    fewest_threaded: int = 8

    # Widths, in units of ω, twice the largest variance of the coordinates along an axis.
    #: BrainIAK's bound.
    widest_factor: float = 1.8
    #: Such a factor varies by 1 % in the mask, and on the cortex hardly reaches the other sphere.
    flat_factor: float = 300.0

    # Descent.
    #: Beyond this many components, L-BFGS reaches a minimum sooner than Gauss–Newton steps.
    many_factors: int = 100
    #: Starts are rough, so the first step is damped.
    first_damping: float = 1e-2
    #: On the way down to rounding, up to this many BFGS steps gain what one Newton step would, in
    #: about its time. So they count as one iteration, and one `max_iter` suits both modes.
    steps_per_exact_iteration: int = 20
    #: Under a robust loss, sketches clip the scaled data here, at 2.8 standard deviations.
    outlier: float = 2.0

    # Twins. test_twins.py holds real fits under the limit, and planted overlaps in place.
    #: The penalty sets in at the first cosine, and no pair should reach the second.
    onset_cosine: float = 0.6
    most_cosine: float = 0.7
    #: A pair at the limit costs this much of a factor's even share of the data's energy.
    twin_cost: float = 0.01
    #: While a pair stays beyond the limit, the penalty is raised tenfold, at most so often.
    most_stiffenings: int = 3
    #: Twins are judged at minima of this relative tolerance, which is that of a fast fit.
    twin_tol: float = 1e-6
    #: Twins' weights oppose each other: on real recordings, the worst pair's cosine is below −0.5.
    opposed_weights: float = -0.3
    #: A residual is white below this correlation between neighbours, which as many pairs measure.
    white_correlation: float = 0.05
    neighbour_pairs: int = 1000
    #: Parting a true pair loses up to this share of what a factor explains; all pairs together
    #: are allowed the second share of what all factors explain.
    parting_loss: float = 0.15
    most_parting_loss: float = 0.05

    # The search for a basin. test_search.py holds it to the fit that starts from the truth.
    #: A coarse sketch has a few dozen cells per factor, but among hundreds of factors only six.
    coarse_cells_per_factor: int = 12
    coarse_cells: tuple[int, int] = (800, 4000)
    fewest_cells_per_factor: int = 6
    #: A fine sketch resolves all but the narrowest factors.
    fine_cells_per_factor: int = 120
    fewest_fine_cells: int = 4000
    #: Smaller cells would save too little time.
    locations_per_cell: int = 3
    #: A sketch keeps twice the temporal components that the factors can span, within these limits.
    fewest_temporal: int = 128
    most_spare_temporal: int = 110
    #: The least ridge penalty of a search. Under least squares, or for data in small units, a
    #: factor could leave the mask at no cost, as its weights grow, until it vanishes.
    search_ridge: float = 0.01
    #: Sketches only have to rank basins, so their descents stop early.
    coarse_tol: float = 2e-4
    middle_tol: float = 1e-4
    #: A few steps show which newcomers are useful, and a dozen show what a relocation gains.
    trial_steps: int = 3
    settling_steps: int = 12
    #: The descents on the finer sketch spare steps on all the data. Mixtures converge slowly.
    middle_steps: int = 30
    mixture_trial_steps: int = 6
    mixture_steps: int = 60
    #: The share of the factors that a round may relocate, so that rounds do not grow with K.
    relocated_share: float = 0.15
    most_relocations: int = 10
    #: A round that gains less than this share of an average factor's worth is the last.
    least_relocation_gain: float = 0.01
    #: Among many factors some relocation always helps a little, so a round must also raise what is
    #: explained by this share.
    least_relative_gain: float = 2e-3
    #: Atoms' widths rise by this ratio; descent bridges the gaps between them.
    atom_width_ratio: float = 2.5
    #: The share of an atom's energy that must lie outside the chosen ones' span, for float32.
    least_new_energy: float = 1e-4
    #: k-means needs only the outline of the cloud, so it gets a sample of this many locations.
    most_clustered: int = 5000

    # Descent on subsets.
    #: More steps on one subset would fit its noise.
    steps_per_subset: int = 3
    #: The descent ends once three subsets together gain less than this share of the objective.
    least_subset_gain: float = 3e-4
    #: Progress is judged on at least this many locations, which keeps the judge's noise low.
    least_tracked: int = 6000

    # Free shapes. Heights and deviations are shares of a radial map's peak.
    #: The candidates for λ. The first leaves the maps as good as radial, and below the last only
    #: the footprint holds them.
    shape_strengths: tuple[float, ...] = (10, 2, 0.4, 0.08, 0.016, 0.003)
    #: λ is chosen on every fourth of sixteen blocks of samples. Single samples are too like their
    #: neighbours, and one long block may be unlike the rest of the recording.
    shape_blocks: int = 16
    blocks_per_held_out: int = 4
    #: A weaker prior makes larger and less stable maps, so it must explain this much more.
    least_shape_gain: float = 0.01
    #: Each candidate starts from the maps of the one before, and the final fit from the best's.
    rounds_per_strength: int = 2
    final_shape_rounds: int = 5
    #: Added to the radial height in the prior's variance, so that a map can reach distant regions.
    least_shape_variance: float = 0.02
    #: A footprint ends at this height, which a Gaussian has at three standard deviations.
    footprint: float = 0.01
    #: The energy allowed beyond it: a tenth, less a margin for the deviations that are dropped.
    stray_share: float = 0.095
    #: Smaller deviations are dropped, which costs about 2 % of the held-out R² on real data.
    least_deviation: float = 0.02

    # HTFA's first template.
    #: A subject's sketch stands in for it in all rounds but the last, so few cells will not do.
    subject_cells_per_factor: int = 100
    fewest_subject_cells: int = 2000
    #: Free fits start from the pooled template, which may lie far from a subject.
    free_steps: int = 20
    #: Two fits found the same factor if its centres are within this share of its radius, √w.
    same_place: float = 0.1
    #: Subjects' own searches are believed above this agreement; in noise it is near 0.
    least_agreement: float = 0.4
    #: Bounds the quadratic cost of finding the most typical subject.
    most_candidates: int = 16

    # HTFA's choice of the prior's strength.
    #: The candidates, as log₁₀ of their ratio to the strength at which prior and data weigh alike.
    log_strengths: tuple[float, ...] = (2, 1, 0.3, -0.3, -1, -1.8, -2.8, -4)
    #: Each candidate starts from the fit under the one before, so few steps do.
    steps_per_strength: int = 5
    #: With this many factors over all subjects, one held-out half of space settles the choice.
    enough_factors: int = 300
    #: Fewer samples cannot be halved, and slabs of space are held out instead.
    fewest_halved_samples: int = 8
    #: Slabs are thinner than a factor, so that each factor is seen by both halves.
    blocks_per_factor: int = 8
    #: The gaps between slabs reach to where the noise's correlation has fallen to this.
    uncorrelated: float = 0.2

    # HTFA's rounds.
    #: A subject's fit is continued in the next round, so it need not converge in this one.
    round_steps: int = 10
    #: A subject's widths start within this many SDs between subjects of the template's.
    farthest_start: float = 3.0
    #: The rounds end below this move of the templates, or this relative change of the objective.
    least_template_move: float = 1e-3
    least_objective_change: float = 1e-5
    #: They have stalled if three rounds do not shrink the smallest move to this share.
    stalled_share: float = 0.9
    #: Anderson acceleration: the updates that it recalls, and its longest move in a node's units.
    anderson_memory: int = 3
    longest_leap: float = 0.1
    #: The spread ignores the farthest tenth of the deviations, which are mostly mismatches.
    untrimmed_share: float = 0.9
    #: The spread is at least this share of the default, so that the prior stays proper.
    least_spread: float = 0.01


TUNING = Tuning()
