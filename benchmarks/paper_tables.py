"""Put the tables and pictures of the runs that papers.py has recorded into the manual. It trains nothing.

    python benchmarks/paper_tables.py

In docs/papers.md and docs/results.md, the table that follows the comment <!-- NAME --> is replaced.
"""

import re
from pathlib import Path

import numpy as np
from paper_pictures import draw
from paper_records import PLAN, TITLES, published, runs_of, scores, seeds_of
from score_tables import percent, table

from fewstep.analysis.uncertainty import estimate
from fewstep.heads.choices import FINE_TUNERS

DOCS = Path(__file__).resolve().parent.parent / "docs"


def with_lead(experiment: str, run: str, over: str, test: str = "test") -> str:
    """The accuracy, and its paired difference from another run's."""
    own, other = scores(experiment, run, test), scores(experiment, over, test)
    return percent(own) if run == over else f"{100 * own.mean():.1f}, {percent(own - other, '+')}"


def measure(experiment: str, run: str, name: str) -> float:
    return float(np.mean([record["measures"][name] for record in seeds_of(experiment, run)]))


def tightness(experiment: str, run: str) -> list[str]:
    return [f"{measure(experiment, run, name):.2f}" for name in ("r_fc", "r_hv")]


def gap() -> str:
    def without_preconditioner(run: str) -> str:
        plain = scores("gap", run, "without-preconditioner")
        return f"{100 * plain.mean():.1f}, {percent(plain - scores('gap', run), '+')}" if plain.size else ""

    rows = [
        [
            TITLES[run],
            with_lead("gap", run, "maml"),
            f"{published('mini-ImageNet accuracy')[run][0]:.1f}",
            with_lead("gap", run, "maml", "birds"),
            without_preconditioner(run),
        ]
        for run in runs_of("gap")
    ]
    return table(["Accuracy, %", "mini-ImageNet", "Published", "Birds", "Without the preconditioner"], rows)


def omniglot() -> str:
    tests = {"test": "1 shot, 15 queries", "one-query": "1 shot, 1 query", "five-shots": "5 shots, 15 queries"}
    rows = [[TITLES[run], *(with_lead("omniglot", run, "maml", test) for test in tests)] for run in runs_of("omniglot")]
    return table(["Accuracy, %", *tests.values()], rows)


def variants() -> str:
    theirs = {
        name.replace("gap --mode ", "mode-"): each[0] for name, each in published("mini-ImageNet accuracy").items()
    }
    behind = {name: f"−{theirs['gap'] - value:.1f}" for name, value in theirs.items() if name != "gap"}
    rows = [[TITLES[run], with_lead("variants", run, "gap"), behind.get(run, "")] for run in runs_of("variants")]
    return table(["Accuracy, %", "Omniglot", "Published difference on mini-ImageNet"], rows)


def clustering() -> str:
    rows = [
        [
            TITLES[run],
            *(with_lead("clustering", run, "classical", f"ridge-{shots}") for shots in (1, 5)),
            ", ".join(map(str, published("CIFAR-FS, R2-D2 net")[run])),
            *tightness("clustering", run),
        ]
        for run in runs_of("clustering")
    ]
    return table(["Accuracy, %", "1 shot", "5 shots", "Published, 1 and 5 shots", "R_FC", "R_HV"], rows)


def fine_tuners() -> str:
    rows = [
        [TITLES[run], *(with_lead("clustering", run, "classical", f"{name}-1") for name in FINE_TUNERS)]
        for run in runs_of("clustering")
    ]
    return table(["Accuracy at 1 shot, %", *(f"`{name}`" for name in FINE_TUNERS)], rows)


def maml_features() -> str:
    runs = {"gap": "maml", "maml-features": "classical"}
    rows = [[TITLES[run], percent(scores(name, run)), *tightness(name, run)] for name, run in runs.items()]
    return table(["", "Accuracy, %", "R_FC", "R_HV"], rows)


def reptile() -> str:
    theirs = {run: f"{values[0]:.1f}" for run, values in published("mini-ImageNet, Conv-4").items()}
    rows = [
        [
            TITLES[run],
            with_lead("reptile", run, "reptile"),
            theirs.get(run, ""),
            f"{measure('reptile', run, 'travel_filter_normalized'):.2f}",
        ]
        for run in runs_of("reptile")
    ]
    return table(["", "Accuracy, %", "Published", "Distance in fine-tuning"], rows)


def record() -> str:
    tests = {
        "`mini-imagenet-best`": ("probabilities", "probabilities-five-shots"),
        "with `--no-class-probabilities`": ("test", "five-shots"),
    }
    ours = [[title, *(percent(scores("record", "classical-fc", test)) for test in two)] for title, two in tests.items()]
    theirs = [f"{value:.2f}" for value in published("mini-ImageNet accuracy")["gap"]]
    return table(["5-way accuracy, %", "1 shot", "5 shots"], [*ours, ["GAP, published", *theirs]])


def sinusoid() -> str:
    theirs = {run: ", ".join(f"{x:.2f}" for x in values) for run, values in published("sinusoid").items()}
    columns = {"sinusoid-5": "5 shots", "sinusoid-5-clipped": "5, clipped", "sinusoid-10": "10", "sinusoid-20": "20"}

    def error(experiment: str, run: str) -> str:
        values, marks = scores(experiment, run), "†" * sum(each["diverged"] for each in seeds_of(experiment, run))
        if not (made := len(seeds_of(experiment, run))):
            return "not run"
        if len(values) < made or not np.isfinite(values).all():  # the mean of the other seeds would flatter it
            return "diverged"
        found = estimate(values)
        digits = 3 if found.mean < 0.1 else 2
        return f"{found.mean:.{digits}f} ± {found.ci95:.{digits}f} {marks}".strip()

    rows = [
        [TITLES[run], *(error(name, run) for name in columns), theirs.get(run, "")]
        for run in PLAN["sinusoid-5"]["runs"]
    ]
    return table(["MSE", *columns.values(), "Published"], rows)


TABLES = {
    each.__name__.replace("_", "-"): each
    for each in (gap, omniglot, variants, sinusoid, clustering, fine_tuners, maml_features, reptile, record)
}


def main() -> None:
    marked = re.compile(r"^(<!-- ([\w-]+) -->\n\n)(?:\|.*\n)*", re.MULTILINE)
    for page in (DOCS / "papers.md", DOCS / "results.md"):
        text = marked.sub(lambda found: found[1] + TABLES[found[2]](), page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")
        for name in re.findall(r"pictures/([\w-]+)-curves\.svg", text):
            draw(name, DOCS / "pictures" / f"{name}-curves.svg")


if __name__ == "__main__":
    main()
