"""Latent models, compared on runs that they did not see."""

from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone

from neurobasis.core.parallel import progress_bar
from neurobasis.kernels._inputs.streams import Data, by_run, flatten, nest
from neurobasis.kernels._math.latent.groups import Streams
from neurobasis.kernels._models.latent import LatentModel


def compare_models(
    models: Mapping[Hashable, LatentModel],
    data: Data,
    *,
    n_jobs: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Leave out each run in turn, fit every model to the others, and score it on that run.

    The score is the models' ``score``: the R² of predicting each modality from the others. A
    stream whose participant and modality occur in no other run cannot be predicted, and is refused.

    Parameters
    ----------
    models : dict
        A `SharedResponseModel` or `SharedResponseGP` by name. Copies of them are fitted.
    data : dict
        ``data[participant][run][modality]`` is a `TimeSeries`. It needs at least two runs.
    n_jobs : int, optional
        The number of fits to run at once, through joblib.
    progress : bool, default True
        Whether to show a progress bar, on a terminal or in a notebook.

    Returns
    -------
    DataFrame
        One row for each run that was left out, and one column for each model.

    Examples
    --------
    >>> from neurobasis.kernels import Gaussian, Response, SharedResponseGP, TimeSeries
    >>> from neurobasis.kernels import make_multimodal_data
    >>> whole = make_multimodal_data({"slow": Gaussian(1.5, 4.0)}, random_state=0)
    >>> def half(series, late):
    ...     return TimeSeries(series.values, series.times, (series.times > 60) == late)
    >>> data = {
    ...     name: {late: {m: half(s, late) for m, s in own.items()} for late in (False, True)}
    ...     for name, own in whole.items()
    ... }
    >>> lagged = SharedResponseGP(1, responses={"slow": Response(Gaussian())})
    >>> compare_models({"no lag": SharedResponseGP(1), "lag": lagged}, data).mean().idxmax()
    'lag'
    """
    listed = list(models.values()) if isinstance(models, Mapping) else []
    if not listed or not all(isinstance(model, LatentModel) for model in listed):
        raise TypeError(
            "models must be a dict of SharedResponseModel or SharedResponseGP by name; "
            f"found {models!r:.80}."
        )
    streams = flatten(data)
    runs = list(by_run(streams))
    if len(runs) < 2:
        raise ValueError(
            "data must hold at least two runs, as data[participant][run][modality]. Split a "
            "long recording into runs."
        )
    n_runs = Counter(stream.pair for stream in streams)
    for stream in streams:
        if n_runs[stream.pair] == 1:
            raise ValueError(
                f"{stream} is the only run of its participant and modality, so no other run "
                "gives its loadings. Leave it out of the comparison."
            )

    jobs = [delayed(_score_run)(model, streams, run) for run in runs for model in listed]
    scores = []
    with progress_bar(total=len(jobs), description="Leaving runs out", progress=progress) as bar:
        for score in Parallel(n_jobs, return_as="generator")(jobs):
            scores.append(score)
            bar.update()
    table = np.reshape(scores, (len(runs), len(listed)))
    return pd.DataFrame(table, pd.Index(runs, name="run", tupleize_cols=False), list(models))


def _score_run(model: LatentModel, streams: Streams, run: Hashable) -> float:
    training = nest({stream: series for stream, series in streams.items() if stream.run != run})
    held_out = nest({stream: series for stream, series in streams.items() if stream.run == run})
    fitted: LatentModel = clone(model).set_params(progress=False).fit(training)
    return fitted.score(held_out)
