"""The sets of the text benchmarks, from a folder of CSV files with the columns text and label.

Banking77 (Casanueva et al. 2020) and CLINC150 (Larson et al. 2019) have NAME-5shot, -train, -valid and -test.csv, and
CLINC150 also -outside-valid and -outside-test.csv. SST-5 (Socher et al. 2013) has sst5-train, -valid and -test.csv.
The customer reviews (Hu and Liu 2004) are one file, which is split here.
"""

from pathlib import Path

import pandas as pd

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS, SENTIMENTS = ("banking77", "clinc150"), ("sst5", "customer-reviews")


def read(folder: Path, name: str, part: str) -> pd.DataFrame:
    if name != "customer-reviews":
        return pd.read_csv(folder / f"{name}-{part}.csv", dtype=str, keep_default_na=False)
    rows = (
        pd.read_csv(folder / f"{name}.csv", dtype=str).dropna().drop_duplicates("text").sample(frac=1, random_state=0)
    )
    return {"test": rows[:1500], "valid": rows[1500:2200], "train": rows[2200:]}[part]


def draws(folder: Path, name: str, shots: int | None = None, first_seed: int = 0) -> list[pd.DataFrame]:
    """The published 5-shot file of an intent set, or five draws of 8 examples of each sentiment."""
    if name in INTENTS:
        return [read(folder, name, "5shot").groupby("label").head(shots or 5)]
    classes = read(folder, name, "train").groupby("label")
    return [classes.sample(shots or 8, random_state=first_seed + draw) for draw in range(5)]
