import numpy as np
import pytest
from scipy import stats

from fewstep.analysis.comparison import CLOCKS, Comparison, Entry
from fewstep.analysis.uncertainty import estimate
from fewstep.distributions import student_quantile


@pytest.mark.parametrize("freedom", [1, 2, 2.7, 30, 5000])
def test_students_t_is_scipys(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-4)


def test_with_one_source_of_variation_the_interval_is_the_textbooks():
    values = np.array([1.0, 2.0, 4.0])
    expected = stats.t.ppf(0.975, 2) * stats.sem(values)
    for table in (values[None], np.tile(values, (5, 1)), np.tile(values, (50, 1)).T):
        assert vars(estimate(table)) == pytest.approx({"mean": 7 / 3, "ci95": expected}, rel=1e-4)


@pytest.mark.parametrize(
    ("seeds", "tasks", "both"), [(1, 0.1, 0.1), (0.1, 1, 1), (0.1, 0.5, 0.6), (0.2, 1, 0.3), (0, 0, 1)]
)
def test_the_interval_covers_the_truth(seeds, tasks, both):
    normal = np.random.default_rng(0).normal
    tables = (
        seeds * normal(size=(3, 1)) + tasks * normal(size=100) + both * normal(size=(3, 100)) for _ in range(1000)
    )
    assert 0.935 < np.mean([not estimate(table).excludes_zero for table in tables]) < 0.997


def comparison(metric, **scores):
    """The n-th method validates at 1, 2 and 3 times n, after 10, 20 and 30 seconds."""
    entries, steps = [], np.array([[1.0, 2, 3]])
    for number, (name, table) in enumerate(scores.items(), 1):
        entries.append(Entry(name, table, number * steps, dict.fromkeys(CLOCKS, 10 * steps)))
    return Comparison(metric, range(len(entries[0].scores)), entries, {}, dict.fromkeys(scores, "support"))


def test_pairing_finds_a_small_steady_gain_and_not_a_lucky_seed():
    base = np.tile(np.random.default_rng(0).normal(0.5, 0.2, 200), (3, 1))
    scores = {
        "a": base,
        "steady": base + np.array([[0.010], [0.011], [0.009]]),
        "lucky": base + np.array([[0], [0], [0.2]]),
    }
    result = comparison("accuracy", **scores)
    assert result.entries[0].estimate.ci95 > 0.02
    assert [row[2] for row in result.tables()["Paired differences"][1:]] == ["steady is better", *["within noise"] * 2]
    assert result.record()["differences"][1]["equal_at"] == {"validation": 3, **dict.fromkeys(CLOCKS, [30, 10])}  # noqa: RUF024
    assert result.tables()["Paired differences"][2][3].startswith("30 s and at most 10 s")
    assert comparison("mse", **scores).differences()[0].better == "a"


def test_one_seed_and_a_diverged_run_claim_no_more_than_they_show():
    base = np.linspace(0, 1, 9)[None]
    result = comparison("mse", a=base, b=base + 1, diverged=base * np.nan)
    assert result.tables()["Paired differences"][1][2] == "a is better on this seed"
    assert "count tasks only" in result.caveat()
    assert [pair.better for pair in result.differences()] == ["a", None, None]
    assert result.tables()["Paired differences"][2][2] == "not finite"
    assert result.record()["differences"][1]["within_noise"] is False
