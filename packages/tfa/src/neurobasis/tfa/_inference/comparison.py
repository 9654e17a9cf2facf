"""Kernels and mixtures side by side, on the same data."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import pandas as pd
from sklearn.base import clone

from neurobasis.core.archive import Saveable
from neurobasis.core.checks import check_choice, check_integer
from neurobasis.core.parallel import progress_bar
from neurobasis.core.plotting import new_figure
from neurobasis.core.seeds import spawn_seeds
from neurobasis.core.typing import FloatArray, PathLike
from neurobasis.tfa._inference.heldout import is_group_model, list_inputs
from neurobasis.tfa._inputs.study import named
from neurobasis.tfa._math.factors import PROFILES
from neurobasis.tfa._models.htfa import HTFA
from neurobasis.tfa._models.tfa import TFA, standardized_sample, typical_sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = ["r2", "n_parameters", "aic", "aicc", "bic"]


@dataclass(frozen=True, eq=False)
class KernelComparison(Saveable):
    """The result of :func:`compare_kernels`.

    Attributes
    ----------
    models : dict
        The fitted models, by ``(kernel, components_per_factor)``.
    sample : int
        A sample of typical strength, from the first subject.
    frame : ndarray of shape (n_voxels,)
        That sample's data, in the fitted space.
    """

    models: dict[tuple[str, int], TFA | HTFA]
    sample: int
    frame: FloatArray

    def __repr__(self) -> str:
        return f"KernelComparison\n{self.table}"

    @property
    def table(self) -> pd.DataFrame:
        """``r2``, ``n_parameters``, ``aic``, ``aicc`` and ``bic``, by kernel and components."""
        rows = [[getattr(m.statistics_, name) for name in _COLUMNS] for m in self.models.values()]
        index = pd.MultiIndex.from_tuples(list(self.models), names=["kernel", "components"])
        return pd.DataFrame(rows, index, _COLUMNS)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each model's R².

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        from neurobasis.tfa.plotting.charts import plot_bars

        values = {_name(key): [model.statistics_.r2] for key, model in self.models.items()}
        return plot_bars(pd.DataFrame(values), "R² of the fitted data", ax)

    def plot_frames(self, *, ax: Axes | None = None) -> Axes:
        """Draw one sample of the data and each model's reconstruction, on one colour scale.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default in a new figure.

        Returns
        -------
        matplotlib Axes
            The axes that were drawn on.
        """
        from neurobasis.tfa.plotting.maps import draw_frames

        frames = {"Data": self.frame}
        for key, model in self.models.items():
            fit = _first_subject(model)
            frames[_name(key)] = fit.inverse_transform(fit.weights_[self.sample])
        return draw_frames(frames, fit, f"Sample {self.sample}", ax)

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : path
            The file to write. An earlier one is replaced only once the new one is complete.
        """
        from neurobasis.core.report import Report

        bars, frames = new_figure(7, 3), new_figure(9, 5.5)
        self.plot(ax=bars.add_subplot())
        self.plot_frames(ax=frames.add_subplot())
        page = Report("Kernels and mixtures").text(
            "These figures describe the fitted data. The criteria assume independent residuals and "
            "a nominal count of parameters, and a larger mixture can end in a worse local minimum."
        )
        page.table(self.table).figure(bars)
        page.figure(frames, "One sample, and what each model makes of it.").save(path)


def compare_kernels(
    model: TFA | HTFA,
    X: Any,
    *,
    kernels: Sequence[str] = ("rbf", "laplace", "mexican_hat"),
    components: Sequence[int] = (1, 2),
    coords: Any = None,
    runs: Any = None,
    confounds: Any = None,
) -> KernelComparison:
    """Fit every kernel with every number of components, all else being equal.

    Parameters
    ----------
    model : TFA or HTFA
        Gives the other settings. It is not changed.
    X : array, image, path or list
        The data, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    kernels : sequence of str, default ("rbf", "laplace", "mexican_hat")
        The radial profiles to compare.
    components : sequence of int, default (1, 2)
        The numbers of components in a factor to compare, each from 1 to 3.
    coords : array or list of arrays, optional
        The voxels' positions, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    runs : array or list of arrays, optional
        The samples' run labels, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.
    confounds : array, DataFrame, path or list, optional
        What to regress out, as in :meth:`TFA.fit` or :meth:`HTFA.fit`.

    Returns
    -------
    KernelComparison
        The fitted models, with a table of their scores.

    Examples
    --------
    >>> from neurobasis.tfa import TFA, make_tfa_data
    >>> truth = make_tfa_data((16, 16), n_factors=2, kernel="laplace", random_state=0)
    >>> model = TFA(n_factors=2, standardize=False)
    >>> found = compare_kernels(model, truth.data, components=[1], coords=truth.coords)
    >>> found.table["bic"].idxmin()[0]
    'laplace'
    """
    names = [check_choice("kernels", kernel, PROFILES) for kernel in kernels]
    counts = [check_integer("components", m, minimum=1, maximum=3) for m in components]
    if not names or not counts:
        raise ValueError("kernels and components must each name at least one choice.")
    group, base = is_group_model(model), clone(model)
    # Every variant gets the same seed.
    if not isinstance(base.random_state, int):
        base.random_state = spawn_seeds(base.random_state, 1)[0]
    reading = {"coords": coords, "runs": runs, "confounds": confounds}
    subject = list_inputs(model, X, **reading)[0]
    with named(subject.name) if group else nullcontext():
        first = subject.read(exact=base.mode == "exact")
    # One subject is read only once.
    if not group:
        X, reading = first, {}
    models = {}
    choices = list(product(names, counts))
    for kernel, m in progress_bar(choices, description="Models", progress=model.progress):
        variant = clone(base).set_params(kernel=kernel, components_per_factor=m)
        models[kernel, m] = variant.fit(X, **reading)
    fit = _first_subject(models[names[0], counts[0]])
    sample = typical_sample(fit.weights_, fit.factors_)
    return KernelComparison(models, sample, standardized_sample(fit, first, sample))


def _first_subject(model: TFA | HTFA) -> TFA:
    return model.subjects_[0] if isinstance(model, HTFA) else model


def _name(key: tuple[str, int]) -> str:
    return f"{key[0]} × {key[1]}"
