"""fewstep's default for tables against mixed models and GPBoost, on groups that none of them has seen.

    python benchmarks/mixed_models.py headline|classes|others|tuning [--validation SEED ...] [--seeds S ...]
    python benchmarks/mixed_models.py sleepstudy

Each ratio is fewstep's MSE, or log loss, over that of the best peer on that table. Its interval is a bootstrap over the
new groups. With --validation, the new groups are left out altogether, and the old ones are split again. The last
command compares the linear case with MixedLM. See grouped_tables.py for the tables and what this needs.
"""

import argparse
import logging
import tempfile

import grouped_tables
import numpy as np
import pandas as pd
import torch
from grouped_tables import Case, Split, loss, peer_predictions, split
from machine import describe

import fewstep
from fewstep.analysis.mixed_model import MixedModel


def own_predictions(case: Case, data: Split, seed: int) -> pd.DataFrame:
    roles = {"task": case.task, "target": case.target, "time": case.columns[0] if case.in_order else None}
    with tempfile.TemporaryDirectory() as folder:
        fewstep.train(data=data.old, out=folder, shots=case.shots, seed=seed, quiet=True, **roles)
        model = fewstep.adapt(folder, data.known)
    found = model.predict_frame(data.asked, interval=None if case.classify else 0.9)
    if case.classify:
        found["prediction"] = found.probability.where(found.prediction == max(model.classes), 1 - found.probability)
    return found.assign(estimate=model.summary["errors"][0]["log_loss" if case.classify else "mse"])


def ratio_interval(case: Case, data: Split, own: np.ndarray, peer: np.ndarray) -> np.ndarray:
    groups = list(data.asked.groupby(case.task, observed=True).indices.values())
    sums = np.array(
        [
            [len(at) * loss(case, data._replace(asked=data.asked.iloc[at]), each[at]) for each in (own, peer)]
            for at in groups
        ]
    )
    drawn = sums[np.random.default_rng(0).integers(len(groups), size=(2000, len(groups)))].sum(1)
    return np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975])


def compare(case: Case, data: Split, seeds: list[int]) -> float:
    peers = peer_predictions(case, data)
    theirs = {name: loss(case, data, each) for name, each in peers.items() if np.isfinite(each).all()}
    best, runs = min(theirs, key=theirs.get), [own_predictions(case, data, seed) for seed in seeds]
    own, y = [loss(case, data, run.prediction.to_numpy()) for run in runs], data.asked[case.target]
    low, high = np.mean([ratio_interval(case, data, run.prediction.to_numpy(), peers[best]) for run in runs], 0)
    text = f"{case.source}: {np.mean(own):.4g} (estimated {np.mean([run.estimate.iloc[0] for run in runs]):.4g}), "
    ratios = np.divide(own, theirs[best])
    text += f"ratio {ratios.mean():.3f} ({low:.3f} to {high:.3f}; by seed {ratios.round(2)})"
    if not case.classify:
        text += f", coverage {np.mean([y.between(run.low, run.high).mean() for run in runs]):.1%}"
    print(f"{text}. Peers: {', '.join(f'{name} {value:.4g}' for name, value in theirs.items())}", flush=True)
    return ratios.mean()


def sleepstudy() -> None:
    """The report's mixed model should give MixedLM's estimates, and the default should predict much as that does."""
    from statsmodels.formula.api import mixedlm

    case = grouped_tables.TUNING[0]
    rows = pd.concat(data := split(case))
    theirs = mixedlm("Reaction ~ Days", rows, groups=rows.Subject, re_formula="~Days").fit(reml=False)
    x, y = (torch.tensor(rows[name].to_numpy(float)) for name in ("Days", "Reaction"))
    ours = MixedModel.fit(x[:, None], y, torch.tensor(pd.factorize(rows.Subject)[0]), [0])
    for name, parts in {"MixedLM": (theirs.fe_params, theirs.cov_re, theirs.scale), "fewstep": ours[1:]}.items():
        print(name, *(np.ravel(part).round(2) for part in map(np.asarray, parts)))
    with tempfile.TemporaryDirectory() as folder:
        fewstep.train(data=rows, out=folder, task="Subject", target="Reaction", shots=5, quiet=True)
        population = fewstep.adapt(folder, rows).predict_frame(rows.assign(Subject="new")).prediction
    print("The default's line for the population:", np.polyfit(rows.Days, population, 1)[::-1].round(2))
    compare(case, data, [0, 1, 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", choices=("headline", "classes", "others", "tuning", "sleepstudy"))
    parser.add_argument("--validation", type=int, nargs="+", default=[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe())
    if arguments.tables == "sleepstudy":
        sleepstudy()
        return
    cases = getattr(grouped_tables, arguments.tables.upper())
    ratios = [compare(case, split(case, seed), arguments.seeds) for case in cases for seed in arguments.validation]
    print(f"Geometric mean of the ratios {np.exp(np.log(ratios).mean()):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
