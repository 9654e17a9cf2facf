"""A small simulated example of every registered result type, and a use of it.

Run this file to write the archives that are missing from `archives`. Each holds a result and the
answer that it gave when it was saved. A state of version 2 or later has that in its file's name.
"""

from copy import copy
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from neurobasis import encoding, kernels, mfpca, synthstudy, tfa
from neurobasis.core.archive import save
from neurobasis.core.archive.state import declaration
from neurobasis.core.images import Hemispheres, read_images
from neurobasis.core.inference import group_test
from neurobasis.synthstudy import sources

ARCHIVES = Path(__file__).with_name("archives")
REGISTERED = {point.name: point for point in entry_points(group="neurobasis.results")}
TIMES = np.linspace(0.1, 0.9, 5)
LAGS = np.linspace(-1, 8, 7)


def pattern(*shape):
    """Numbers that no change of a random generator or simulator can alter."""
    return np.sin(np.arange(np.prod(shape), dtype=float) ** 2).reshape(shape)


@cache
def brain():
    options = {"n_samples": 8, "n_factors": 2, "width_range": (900, 1200), "dtype": np.float32}
    return tfa.make_tfa_data(mask="mni152", resolution=24, random_state=0, **options)


@cache
def cohort():
    options = {"n_samples": 12, "n_factors": 2, "shared": 0.8, "dtype": np.float32}
    return tfa.make_htfa_data((10, 10), groups=list("aabb"), random_state=0, **options)


@cache
def htfa():
    model = tfa.HTFA(2, standardize=False, random_state=0)
    return model.fit(cohort().data, coords=cohort().coords, groups=cohort().groups)


def analysis(function, *arguments, **options):
    model = tfa.TFA(2, standardize=False, random_state=0)
    data = tfa.make_tfa_data((12, 12), n_samples=20, n_factors=2, random_state=0)
    return function(model, data.data, *arguments, coords=data.coords, **options)


@cache
def words():
    embeddings = dict(enumerate(pattern(12, 3)))
    options = {"n_permutations": 9, "random_state": 0}
    return tfa.decode_words(htfa(), cohort().data, np.arange(12), embeddings, **options)


def film():
    people = pd.DataFrame({"participant_id": ["sub-1"], "Child_Adult": ["adult"]})
    confounds = pd.DataFrame({"csf": pattern(8)})
    return tfa.DevelopmentData([brain().data], [brain().space], [confounds], people)


def hemispheres():
    vertices = [pattern(642, 1, 1, 3).astype(np.float32) + shift for shift in (2, 3)]
    return read_images(Hemispheres(*(nibabel.MGHImage(each, None) for each in vertices))).space


def grayordinates():
    cortex = nibabel.cifti2.BrainModelAxis.from_surface([0, 2, 5], 8, "cortex_left")
    times = nibabel.cifti2.SeriesAxis(0, 2, 4)
    return read_images(nibabel.Cifti2Image(pattern(4, 3) + 2, (times, cortex))).space


def voxels():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 5))
    return X, X @ rng.normal(0, 0.4, (5, 6)) + rng.standard_normal((80, 6)), np.arange(80) // 20


@cache
def ridge():
    X, Y, runs = voxels()
    return encoding.BandedRidgeCV({"a": 2, "b": 3}, delays=[0, 1]).fit(X, Y, runs=runs)


@cache
def evaluation():
    X, Y, runs = voxels()
    design = encoding.feature_sets_design({"a": X[:, :2], "b": X[:, 2:]}, runs=runs)
    options = {"delta_sets": "all", "weight_retention": "primal", "return_predictions": True}
    return encoding.run_banded_ridge(encoding.banded_ridge_model(Y, design, 4, **options))


@cache
def gaze():
    return mfpca.make_sparse_curves(24, random_state=0)


@cache
def components():
    return mfpca.SparseMFPCA(2, grid=np.linspace(0, 1, 11)).fit(gaze().curves)


def effect_test():
    curves = gaze().curves.with_covariates({"hard": np.arange(24) % 2})
    fit = mfpca.SparseMFPCA(formula="hard", grid=np.linspace(0, 1, 11)).fit(curves)
    return fit.test(n_permutations=99)


def bandwidths():
    return mfpca.select_sparse_mfpca_bandwidths(
        gaze().curves,
        mean_bandwidths=[0.3],
        covariance_bandwidths=[0.3],
        measurement_error=[0.0025, 0.0036],
        grid=np.linspace(0, 1, 11),
    )


def lagged():
    return kernels.Response.lag_only(kernels.Gaussian(1.5, 2.0), bounds={"lag": (0, 6)})


@cache
def response_maps():
    times, onsets = np.arange(100.0), np.arange(3, 90, 7.3)
    signal = 3 * kernels.regressor(kernels.Gaussian(1.5, 3), times, onsets)
    volumes = signal + 0.1 * pattern(3, 3, 2, 100)
    image = nibabel.Nifti1Image(volumes + 100, np.eye(4))
    return kernels.fit_response_maps(image, lagged(), onsets=onsets, t_r=1)


def response_fit(response=None):
    times, onsets = np.arange(100.0), np.arange(3, 90, 11.3)
    values = 3 * kernels.regressor(kernels.Gaussian(1.5, 3), times, onsets) + 0.1 * pattern(100)
    return kernels.fit_response(
        kernels.TimeSeries(values, times), response or lagged(), onsets=onsets
    )


def modalities():
    options = {"n_features": 2, "duration": 60.0, "random_state": 0}
    return kernels.make_multimodal_data({"slow": kernels.Gaussian(1.5, 3)}, **options)


@cache
def gaussian_process():
    return kernels.SharedResponseGP(
        responses={"slow": lagged()},
        noise=kernels.Prior.lognormal(-1.4, 1.0),
        priors={"slow": {"lag": kernels.Prior.uniform(0, 6)}},
    ).fit(modalities())


def latent(model):
    series = kernels.TimeSeries(pattern(30, 2), np.arange(0, 60, 2.0))
    return model.infer_latent({"p1": {"slow": series}}).values


def power_search():
    study = synthstudy.Study(
        lambda rng, shift: rng.normal(shift), {"z": lambda z: {"reject": z > 2}}, {"shift": 1.0}
    )
    return synthstudy.solve_power(study, "shift", (0, 6), mcse=0.03, random_state=0)


@cache
def simulation():
    return synthstudy.Study(
        lambda rng, size: rng.standard_normal(size),
        {
            "mean": lambda x: {"b": x.mean(), "ends": x[:2], "sorted": np.sort(x)[:3]},
            "median": lambda x: {"b": np.median(x), "ends": x[-2:], "sorted": np.sort(x)[-3:]},
        },
        design={"size": [5, 9]},
        truth={"b": 0.0},
        moments=["sorted"],
    ).run(n_replicates=8, random_state=0)


def source_study():
    """The worked study, with most of its maps and cells left out to keep the file small."""
    study = sources.run_source_study(2)
    return replace(
        study,
        first_maps={"target": study.first_maps["target"]},
        parts={"mean": synthstudy.bias_variance(pattern(10, 3), np.zeros(3))},
        noise=simulation(),
    )


def evaluated(kernel):
    return kernel.evaluate(LAGS)


#: For each registered name, a function that makes an example and one that uses it.
EXAMPLES = {
    "core.CiftiSpace": (grayordinates, lambda r: r.to_image(pattern(3)).get_fdata()),
    "core.HemisphereSpace": (hemispheres, lambda r: r.to_image(pattern(1284)).right.get_fdata()),
    "core.Hemispheres": (
        lambda: Hemispheres(pattern(3), -pattern(3)),
        lambda r: r.right,
    ),
    "core.Structure": (lambda: grayordinates().structures[0], lambda r: r.vertices),
    "core.Fold": (lambda: evaluation().outer_folds[0], lambda r: r.test),
    "core.GroupTestResult": (lambda: group_test(pattern(8, 3)), lambda r: r.threshold()),
    "core.ImageSpace": (lambda: brain().space, lambda r: r.coords[::50]),
    "encoding.BandedRidgeCV": (ridge, lambda r: r.predict(pattern(6, 5))),
    "encoding.BandedRidgeResult": (evaluation, lambda r: r.summary()["r2"]),
    "encoding.FoldWeights": (lambda: evaluation().weights[0], lambda r: r.weights),
    "encoding.PermutationResult": (
        lambda: encoding.permutation_test(
            ridge(), pattern(40, 5), pattern(40, 6), n_permutations=19
        ),
        lambda r: r.table["p"],
    ),
    "kernels.BatemanSCR": (lambda: kernels.BatemanSCR(lag=1), evaluated),
    "kernels.DoubleGamma": (lambda: kernels.DoubleGamma(lag=1), evaluated),
    "kernels.Estimate": (lambda: gaussian_process().latents_, lambda r: r.variance),
    "kernels.FreeForm": (lambda: kernels.FreeForm(0, 8), lambda r: r.knots(0.5)),
    "kernels.FreeFormFit": (
        lambda: response_fit(kernels.FreeForm(0, 8)),
        lambda r: r.predict(LAGS, onsets=[0.0]),
    ),
    "kernels.Gamma": (lambda: kernels.Gamma(lag=1), evaluated),
    "kernels.Gaussian": (lambda: kernels.Gaussian(2, 1), evaluated),
    "kernels.GroupResponse": (
        lambda: kernels.group_response(
            [response_fit(), response_fit(kernels.Response.lag_only(kernels.Gaussian(1.2)))]
        ),
        lambda r: r.summary()["estimate"],
    ),
    "kernels.Identity": (kernels.Identity, lambda r: r.support),
    "kernels.KernelPrior": (
        lambda: kernels.KernelPrior(kernels.Gamma(), 2.0),
        lambda r: r.strength * evaluated(r.reference),
    ),
    "kernels.Matern32": (lambda: kernels.Matern32(2.0), lambda r: r.covariance(LAGS)),
    "kernels.MultimodalData": (modalities, lambda r: r["p1"]["slow"].values),
    "kernels.Prior": (lambda: kernels.Prior.normal(1, 2), lambda r: r.log_density(0.5)),
    "kernels.Response": (lagged, lambda r: r.support_envelope()),
    "kernels.ResponseFit": (response_fit, lambda r: [r.r2, r.kernel.peak_time]),
    "kernels.ResponseMaps": (response_maps, lambda r: r.to_image("lag").get_fdata()),
    "kernels.SampledKernel": (lambda: kernels.SampledKernel([0, 2, 5], [0, 1, 0]), evaluated),
    "kernels.SharedResponseGP": (gaussian_process, latent),
    "kernels.SharedResponseModel": (
        lambda: kernels.SharedResponseModel(1, latent_dt=1.0, responses={"slow": lagged()}).fit(
            modalities()
        ),
        latent,
    ),
    "kernels.TimeSeries": (lambda: response_fit().series, lambda r: r.values),
    "mfpca.Bands": (
        lambda: components().predict_bands(gaze().curves[:2]),
        lambda r: r.to_table()["upper"],
    ),
    "mfpca.BandwidthSelection": (bandwidths, lambda r: r.summary["loss"]),
    "mfpca.Basis": (lambda: components().model_.basis, lambda r: r.matrix(TIMES)),
    "mfpca.Calibration": (lambda: components().calibration(gaze().curves), lambda r: r.coverage),
    "mfpca.Curves": (lambda: gaze().curves, lambda r: r[:2].to_table()["x"]),
    "mfpca.EffectTest": (effect_test, lambda r: r.table["statistic"]),
    "mfpca.FactorModel": (lambda: components().model_, lambda r: r.covariance_at(TIMES)),
    "mfpca.SimulatedCurves": (
        lambda: mfpca.make_sparse_curves(4, random_state=0),
        lambda r: r.scores,
    ),
    "mfpca.SparseMFPCA": (components, lambda r: r.predict(r.curves_[:2], TIMES)),
    "mfpca.TimeAxis": (lambda: gaze().curves.axis, lambda r: r.numbers(TIMES, "times")),
    "synthstudy.BiasVariance": (
        lambda: synthstudy.bias_variance(pattern(10, 3), np.zeros(3)),
        lambda r: r.variance,
    ),
    "synthstudy.Comparison": (lambda: synthstudy.compare(*pattern(2, 10)), lambda r: r.p_value),
    "synthstudy.Interval": (lambda: synthstudy.mean_interval(pattern(10)), lambda r: r.upper),
    "synthstudy.Minimum": (
        lambda: synthstudy.bootstrap_minimum(pattern(10, 3), [1, 2, 3], random_state=0),
        lambda r: r.table.select_dtypes("number"),
    ),
    "synthstudy.Moments": (
        lambda: simulation().moments("sorted", "mean", size=5),
        lambda r: r.mean,
    ),
    "synthstudy.Plan": (lambda: simulation().plan, lambda r: r.as_dict()["n_replicates"]),
    "synthstudy.PowerSearch": (power_search, lambda r: r.location.value),
    "synthstudy.Results": (
        simulation,
        lambda r: r.performance("b").query("measure == 'bias'")["value"],
    ),
    "synthstudy.SourceStudy": (
        source_study,
        lambda r: r.first_draw["spatial_sum"],
    ),
    "tfa.DevelopmentData": (film, lambda r: r.coords[0][::50]),
    "tfa.EffectTest": (
        lambda: tfa.permutation_test(
            htfa(), participants={"age": [20, 41, 33, 57]}, formula="age", n_permutations=5
        ),
        lambda r: r.table[["estimate", "t", "p"]],
    ),
    "tfa.FactorChoice": (
        lambda: analysis(tfa.choose_n_factors, [1, 2, 3], block_size=2),
        lambda r: r.n_factors,
    ),
    "tfa.FactorPrior": (lambda: htfa().subjects_[0].prior, lambda r: r.mean.centers),
    "tfa.FitStatistics": (lambda: htfa().statistics_, lambda r: [r.r2, r.bic]),
    "tfa.GroupTest": (
        lambda: tfa.permutation_test(htfa(), n_permutations=5, random_state=0),
        lambda r: r.table.select_dtypes("number"),
    ),
    "tfa.HTFA": (htfa, lambda r: copy(r).set_params(mode="exact").transform([pattern(3, 100)] * 4)),
    "tfa.HTFAData": (cohort, lambda r: r.centers),
    "tfa.HeldOutScores": (
        lambda: analysis(tfa.held_out_reconstruction, block_size=2, random_state=0),
        lambda r: r.summary,
    ),
    "tfa.KernelComparison": (
        lambda: analysis(tfa.compare_kernels, components=[1]),
        lambda r: r.table.select_dtypes("number"),
    ),
    "tfa.TFA": (
        lambda: tfa.TFA(2, mask=brain().space.mask_img, standardize=False, random_state=0).fit(
            brain().space.to_image(brain().data)
        ),
        lambda r: r.transform(r.space_.to_image(pattern(3, r.space_.n_voxels))),
    ),
    "tfa.TFAData": (brain, lambda r: r.centers),
    "tfa.TimeDecoding": (
        lambda: tfa.decode_time_points(
            list(pattern(4, 12, 3)), window=2, n_splits=2, n_permutations=9, random_state=0
        ),
        lambda r: [r.accuracy, r.p_value],
    ),
    "tfa.WordDecoding": (words, lambda r: r.table.select_dtypes("number")),
    "tfa.WordNull": (lambda: words().null, lambda r: r.permutations),
}


def answer(name, result):
    return np.asarray(EXAMPLES[name][1](result), dtype=float)


def version_of(name):
    return declaration(REGISTERED[name].load()).version


def name_of(path):
    return path.stem.partition("-v")[0]


if __name__ == "__main__":
    for name in sorted(REGISTERED):
        suffix = f"-v{version_of(name)}" if version_of(name) > 1 else ""
        if not (path := ARCHIVES / f"{name}{suffix}.zip").exists():
            result = EXAMPLES[name][0]()
            save({"result": result, "answer": answer(name, result)}, path)
            print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")
