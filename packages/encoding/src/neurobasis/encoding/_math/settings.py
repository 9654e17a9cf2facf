"""What goes into the mathematics: the design, the folds, the settings and the tuning constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from neurobasis.core.folds import Fold
from neurobasis.core.typing import FloatArray, IntArray

MIB = 2**20

#: When columns are divided by their standard deviations: over all rows, anew in every training
#: set, or never.
Scaling = Literal["once", "split", "none"]


class Design(NamedTuple):
    """The predictors, as arrays."""

    #: (samples, columns), with each band's columns together.
    X: FloatArray
    #: The number of columns in each band.
    widths: tuple[int, ...]
    #: (samples, nuisance columns), which are not penalised; None if there are none.
    nuisance: FloatArray | None
    #: (samples,) codes of the runs, at whose edges the noise starts anew; None is one run.
    runs: IntArray | None = None


class ResponseSource(Protocol):
    """A (samples, responses) matrix that is read in blocks of columns."""

    @property
    def n_responses(self) -> int:
        """The number of columns, usable or not."""

    @property
    def usable(self) -> IntArray:
        """The columns to fit, in ascending order."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision in which they are solved."""

    @property
    def files(self) -> object | None:
        """What a worker can read for itself; None if the values must be sent to it."""

    def read(self, columns: IntArray) -> FloatArray:
        """Return the (samples, columns) values."""

    def reader(self, columns: IntArray) -> Callable[[], FloatArray]:
        """Return a function that gives those values in another process."""


class OuterFold(NamedTuple):
    """Rows to fit on, rows to predict, and the inner folds that tune the fit.

    All rows are numbered as in the whole data. An estimator has one outer fold, without test rows.
    """

    train: IntArray
    test: IntArray
    inner: list[Fold]


class Candidate(NamedTuple):
    """An overall penalty, and each band's share of the prior variance."""

    alpha: float
    theta: tuple[float, ...]


class Fitted(NamedTuple):
    """One model's fit to a block of normalised responses, which are the rows of every field."""

    #: Primal or dual weights. An average has a set of dual weights for each band, side by side.
    weights: FloatArray
    #: The chosen candidate's values or, for an average, their posterior means.
    alpha: FloatArray
    theta: FloatArray
    #: The position of the chosen or the most probable candidate, or -1, and the loss in tuning.
    chosen: IntArray
    losses: FloatArray


def candidate_values(
    candidates: Sequence[Candidate], chosen: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the alphas and thetas at the positions `chosen`, with NaN for position -1."""
    table = np.array([[candidate.alpha, *candidate.theta] for candidate in candidates])
    missing = np.full(table.shape[1], np.nan)
    values = np.vstack([table, missing])[chosen]
    return values[..., 0], values[..., 1:]


@dataclass(frozen=True)
class Tuning:
    """The candidates, and the rules for choosing among them."""

    #: The candidates of the full model and then of each reduced one, by alpha and then theta.
    models: list[list[Candidate]]
    #: "mse", "r2" or "correlation", of the pooled inner predictions.
    metric: str = "mse"
    #: Whether the candidates are averaged. Otherwise each response takes its best.
    averaged: bool = False
    #: Whether the responses of a region have one alpha, and one theta.
    share_alpha: bool = False
    share_theta: bool = False
    #: Whether every candidate's scores are kept.
    diagnostics: bool = False

    @property
    def shared(self) -> bool:
        """Whether a parameter is pooled over responses."""
        return self.share_alpha or self.share_theta

    @cached_property
    def n_candidates(self) -> int:
        """The number of different candidates in all models."""
        return len(set().union(*self.models))

    @cached_property
    def thetas(self) -> list[tuple[float, ...]]:
        """The different thetas in all models."""
        return list({candidate.theta for model in self.models for candidate in model})


@dataclass(frozen=True)
class Settings:
    """All that a fit or an evaluation is told besides its data. The values have been checked."""

    tuning: Tuning
    scaling: Scaling
    #: "auto", "direct", "svd_primal" or "dual_kernel".
    solver: str
    device: str | None
    #: Responses in one matrix product.
    batch_size: int
    #: The limit, for each worker, on working arrays and separately on cached factors.
    memory_limit_mb: float
    #: Draws the responses that an average learns from.
    seed: int

    @property
    def spectral(self) -> bool:
        """Whether the solver always decomposes, where the others use Cholesky factors."""
        return self.solver in ("svd_primal", "dual_kernel")


@dataclass(frozen=True)
class Retention:
    """What an evaluation keeps besides scores and selections."""

    predictions: bool = False
    #: "none", "primal" or "dual".
    weights: str = "none"


@dataclass(frozen=True)
class Constants:
    """The tuning constants of the solver and the tests."""

    # These shape the average over candidates. They were chosen on other data than the benchmarks'.
    #: The most responses from which the noise model and the prior are learnt.
    pilot_size: int = 1024
    #: The highest order of the autoregressive noise.
    noise_order: int = 8
    #: The multiples of the residuals' autocorrelation that are tried besides white noise.
    whitening_strengths: tuple[float, ...] = (0.6, 0.95)
    #: The divisors of the log likelihood that are tried.
    temperatures: tuple[float, ...] = (1.0, 2.0)
    #: Folds are tried until they have held out this many values.
    values_checked: int = 100_000
    #: Steps of expectation-maximisation, and the weight of the even prior that it starts from.
    prior_steps: int = 20
    imaginary_responses: float = 10.0
    #: A theta this much less probable than a response's best is left out of its average.
    negligible_theta: float = 0.03
    #: Lists of no more candidates than this are too coarse to average.
    few_candidates: int = 12

    # These two can change any result.
    #: Past this leverage, the nuisance's fit to a row is uncertain by twice the noise.
    most_leverage: float = 4.0
    #: Losses this close, relatively, are a tie, which goes to the smaller alpha as in rMVPA.
    tie: float = 1e-12

    # These shape the tests. The calibration scripts among the benchmarks justify them.
    #: Cleaning is taken to remove what it would of white noise or of this AR(1), whichever is more.
    slow_noise: float = 0.7
    #: A frequency that cleaning all but removes is restored as if this share of it were left.
    least_power_left: float = 0.05

    # These guard the precision. The tests against the dense reference justify them.
    #: The condition numbers past which a Cholesky factor is not trusted.
    worst_condition_float32: float = 2e4
    worst_condition_float64: float = 1e10
    #: The largest relative rounding error in a fold's block of I - H.
    most_block_error: float = 1e-4

    # These affect only time and memory.
    #: The share of the memory limit in which an average keeps scores between its two passes.
    share_for_scores: float = 0.02
    #: Responses for each row, above which the dual form's errors are taken as a quadratic form.
    responses_for_form: float = 1.3
    #: Held-out rows for each column, above which they are rotated into fewer directions.
    rows_for_rotation: float = 1.15
    #: Matrices up to this size are factored by one call of LAPACK.
    leaf_size: int = 160
    #: Triangles are cut into panels at least this wide, so that products stay efficient.
    panel_width: int = 128
    #: Blocks that share operators hold at least this many responses, for the same reason.
    smallest_block: int = 1024


CONSTANTS = Constants()
