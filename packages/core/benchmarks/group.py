"""The group test beside nilearn's, and its family-wise error."""

import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols

from neurobasis.core.inference import group_test

N_EFFECTS = 1000


def people(rng, n_subjects):
    """Two arms of unequal size, whose ages differ by two standard deviations."""
    treated = np.arange(n_subjects) < 0.4 * n_subjects
    age = 2 * treated + rng.standard_normal(n_subjects)
    return pd.DataFrame({"treated": treated, "age": age})


def study(seed, n_subjects, n_measures):
    rng = np.random.default_rng(seed)
    table = people(rng, n_subjects)
    values = rng.standard_normal((n_subjects, n_measures))
    values[table["treated"], :N_EFFECTS] += 3
    return {"values": values, "treated": table["treated"].to_numpy(), "age": table["age"]}


def ours(stopwatch, values, treated, age, test):
    table = pd.DataFrame({"treated": treated, "age": age})
    model = {"mean": ("1", "1"), "arm": ("treated + age", "treated")}[test]
    with stopwatch:
        found = group_test(values, table, *model).table
    return {"t": found["t"], "p_corrected": found["p_corrected"]}


def nilearn(stopwatch, values, treated, age, test):
    model = {
        "mean": {"tested_vars": np.ones((len(age), 1)), "model_intercept": False},
        "arm": {"tested_vars": 1.0 * treated[:, None], "confounding_vars": age[:, None]},
    }[test]
    with stopwatch:
        found = permuted_ols(target_vars=values, n_perm=9999, random_state=0, **model)
    return {"t": found["t"][0], "p_corrected": 10 ** -found["logp_max_t"][0]}


def findings(answer):
    found = answer["p_corrected"] <= 0.05
    return {
        "largest t": answer["t"].max(),
        "true findings": found[:N_EFFECTS].sum(),
        "false findings": found[N_EFFECTS:].sum(),
    }


def null_studies(rng, n_subjects=24, n_measures=200):
    """The arguments of a test whose null hypothesis is true, for each design."""
    table = people(rng, n_subjects)
    shape = (n_subjects, n_measures)
    ageing = table[["age"]].to_numpy() * rng.standard_normal(n_measures)
    visits = pd.concat([table.assign(after=False), table.assign(after=True)])
    visits["subject"] = visits.index
    paired = np.tile(3 * rng.standard_normal(shape), (2, 1))
    paired += rng.standard_t(3, paired.shape)
    practised = paired + visits[["after"]].to_numpy()
    patients = pd.DataFrame({"patient": np.arange(n_subjects) < n_subjects / 4})
    variable = np.where(patients, 1.5, 1) * rng.standard_normal(shape)
    return {
        "unequal spread": (variable, patients, "patient"),
        "mean": (rng.standard_normal(shape),),
        "mean with heavy tails": (rng.standard_t(2, shape),),
        "covariate": (ageing + rng.standard_normal(shape), table, "treated + age", "treated"),
        "covariate with heavy tails": (
            ageing + rng.standard_t(2, shape),
            table,
            "treated + age",
            "treated",
        ),
        "pairs": (paired, visits, "after", None, "subject"),
        "interaction": (practised, visits, "treated * after", "treated:after", "subject"),
    }


def family_wise_errors(stopwatch, seed, n_studies):
    rng = np.random.default_rng(seed)
    errors = {}
    with stopwatch:
        for _ in range(n_studies):
            for name, arguments in null_studies(rng).items():
                test = group_test(*arguments, n_permutations=199, random_state=rng)
                errors.setdefault(name, []).append(test.table["p_corrected"].min() <= 0.05)
    return errors


def rates(answer):
    return {name: errors.mean() for name, errors in answer.items()}
