"""The charts of actual against expected claims: lift, double lift and the Lorenz curve. See model/experience.py."""

from __future__ import annotations

from collections.abc import Mapping

from cate_spark.model.experience import Curve, ExperienceTable
from cate_spark.report.charts import Chart, Series, line_chart

NAMES = {
    "policy": "This policy",
    "everything": "With everything",
    "nothing": "With nothing bought",
    "first": "On its first night",
}
_STYLES = {"policy": "c0", "everything": "c1", "nothing": "c2", "first": "c2"}


def lift_chart(bands: ExperienceTable, rival: str | None = None) -> Chart:
    """Returns a chart of each band's actual and expected frequency. With a `rival`, it is one of double lift."""
    numbered = list(enumerate(bands, 1))
    intervals = [
        (x, row.interval[0] * row.expected_frequency, row.interval[1] * row.expected_frequency)
        for x, row in numbered
    ]
    series = [
        Series("Actual", [(x, row.actual_frequency) for x, row in numbered], "ink", intervals),
        Series(NAMES["policy"], [(x, row.expected_frequency) for x, row in numbered], _STYLES["policy"]),
    ]
    if not rival:
        return line_chart(
            series, "Band, by expected frequency", "Frequency", x_ticks=range(1, len(bands) + 1)
        )
    series.append(Series(NAMES[rival], [(x, row.rival_frequency) for x, row in numbered], _STYLES[rival]))
    title = f"Band, by this policy's frequency over that {NAMES[rival].lower()}"
    return line_chart(series, title, "Frequency", x_ticks=range(1, len(bands) + 1))


def lorenz_chart(curves: Mapping[str, Curve]) -> Chart:
    """Returns a chart of the Lorenz curves, with the diagonal as a guide. The policy's is drawn last, on top."""
    drawn = [
        Series(NAMES[name], curve, f"{_STYLES[name]} smooth") for name, curve in reversed([*curves.items()])
    ]
    chance = Series("Chance", [(0, 0), (1, 1)], "guide")
    return line_chart(
        [chance, *drawn], "Share of time on risk, the safest first", "Share of claims", style="%"
    )
