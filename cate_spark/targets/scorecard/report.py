"""The evaluation of a policy around an incumbent, in words and as a page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cate_spark.report import case, wording
from cate_spark.report.charts import Series, line_chart
from cate_spark.report.description import describe, describe_agreement
from cate_spark.report.formats import count, percent, stated_percent
from cate_spark.report.pages import render

if TYPE_CHECKING:
    from cate_spark.targets.scorecard.evaluation import IncumbentEvaluation


def evaluation_answer(evaluation: IncumbentEvaluation) -> list[str]:
    """The headline, and then what the interval shows of the bound."""
    spec, (low, high) = evaluation.model.spec, evaluation.interval
    assert spec.incumbent
    found, limit = describe_agreement(spec, evaluation.agreement), spec.incumbent.total_bound
    tested = f"On {count(evaluation.records, 'test record')}, "
    if not limit and not found.disagreements:
        verdict = tested + "no decision differed from the incumbent's, and in this mode none can."
    else:
        shows = "agree with the bound of {}, but are too few to confirm it by themselves"
        if high <= limit:
            shows = "confirm the bound of {}"
        elif low > limit:
            shows = "show that the bound of {} does not hold for them"
        elif found.disagreement > limit:
            shows = "are above the bound of {}, though by no more than chance could explain"
        verdict = (
            f"{tested}{percent(found.disagreement)} got a final decision other than the incumbent's (95% "
            f"interval {percent(low)} to {percent(high)}). These records {shows.format(stated_percent(limit))}."
        )
    return [
        f"{wording.saving(found)}.",
        verdict,
        *wording.wrong_decisions(found, spec.incumbent.max_disagreement),
        *wording.incomplete(found),
        *case.sentences(evaluation.case),
    ]


def evaluation_page(evaluation: IncumbentEvaluation) -> str:
    methods = dict.fromkeys(option.method for option in evaluation.options)
    bill = describe_agreement(evaluation.model.spec, evaluation.agreement)
    curves = [
        Series(
            method,
            [
                (o.max_disagreement, o.spend / (bill.full_bill or 1))
                for o in evaluation.options
                if o.method == method
            ],
            "idle" if method == "everything" else f"c{number}",
        )
        for number, method in enumerate(sorted(methods, key="everything".__eq__))
    ]
    return render(
        "incumbent_evaluation.html",
        evaluation=evaluation,
        answer=evaluation_answer(evaluation),
        agreement=bill,
        chart=line_chart(curves, "Certified bound on disagreement", "Share of the full bill", style="%"),
        model=describe(evaluation.model, evaluation.card),
    )
