"""Run the gallery's studies of tfa and encoding at full size, and print their tables."""

import runpy
from pathlib import Path

import matplotlib
import pandas as pd

GALLERY = Path(__file__).with_name("gallery")
SEED = 1  # The gallery and its tests use 0.


def run(script, n_replicates):
    study = runpy.run_path(str(GALLERY / script))["study"]
    results = study.run(n_replicates=n_replicates, random_state=SEED)
    rows = results.table
    failed, warned = (rows["error"] != "").sum(), (rows["warnings"] != "").sum()
    print(
        f"\n{script}: {n_replicates} replicates, {len(rows)} fits, {failed} failed, {warned} warned"
    )
    return results


def with_error(values, errors, digits):
    return values.combine(errors, lambda value, error: f"{value:.{digits}f} ({error:.{digits}f})")


def measure(results, output, digits=3):
    """An output's mean, by cell and method."""
    summary = results.performance(output)
    rows = summary[summary["measure"] == "mean"].set_index([summary.columns[0], "method"])
    return with_error(rows["value"], rows["mcse"], digits)


def difference(results, output, better, digits):
    """The paired difference from the comparator, beside the method that it belongs to."""
    rows = results.compare(output, better=better)
    rows = rows.set_index([rows.columns[0], "method"])
    return with_error(rows["difference"], rows["mcse"], digits)


def show(columns):
    table = pd.concat(columns, axis=1).fillna("").reset_index()
    print("\n| " + " | ".join(name[0].upper() + name[1:] for name in table.columns) + " |")
    print("|---" * table.shape[1] + "|")
    for row in table.itertuples(index=False):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def main():
    matplotlib.use("agg")

    tfa = run("plot_4_tfa_recovery.py", 100)
    show({"Share found": measure(tfa, "found"), "Distance in voxels": measure(tfa, "distance")})

    ridge = run("plot_5_banded_ridge.py", 100)
    gain = difference(ridge, "r2", "higher", 4)
    show({"Held-out R²": measure(ridge, "r2", digits=4), "Paired difference": gain})


if __name__ == "__main__":
    main()
