import numpy as np
import pytest

from cate_spark.cli import main
from cate_spark.evaluation.bootstrap import resampled_means
from cate_spark.targets.classes.metrics import SimulationResult, score


def test_scores_match_a_worked_example_with_weights():
    labels, positive = np.array([0, 0, 1, 1]), np.array([0.1, 0.6, 0.4, 0.8])
    simulated = SimulationResult(
        labels=labels,
        weights=np.array([3.0, 3, 1, 1]),
        holder_weights=np.array([3.0, 3, 1, 1]),
        buys=np.array([0, 1, 1, 1]),
        probabilities=np.column_stack([1 - positive, positive]),
        prediction=np.array([0, 1, 0, 1]),
        decision=np.array([0, 1, 0, 1]),
        products=np.array([0, 2, 1, 1]),
        bill=np.array([0.0, 4, 2, 2]),
        log_loss=np.ones(4),
        decision_loss=np.array([0.0, 10, 50, 0]),
    )
    assert vars(score(simulated)) == pytest.approx(
        {
            "accuracy": 4 / 8,
            "recall": 1 / 2,
            "precision": 1 / 4,
            "f1": 1 / 3,
            "auc_roc": 3 / 4,
            "auc_pr": (1 + 2 / 5) / 2,
            "log_loss": 1,
            "calibration_error": (3 * 0.1 + 3 * 0.6 + 0.6 + 0.2) / 8,
            "spend": 2,
            "products": 1,
            "decision_loss": 10,
        }
    )


def test_the_bootstrap_matches_the_standard_error_however_often_records_recur():
    values = np.random.default_rng(0).normal(size=(400, 1))
    once = resampled_means(values, np.ones(400), np.arange(400), 0)
    tenfold = resampled_means(np.tile(values, (10, 1)), np.ones(4000), np.tile(np.arange(400), 10), 0)
    assert once[0] == pytest.approx(values.mean())
    assert once[1:].std() == pytest.approx(values.std() / 20, rel=0.1)
    assert tenfold == pytest.approx(once)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "cate,kbset"], "Did you mean 'kbest'?"),
        (["--methods", ","], "--methods is empty"),
        (["--sweep", "avrage"], "Did you mean 'average'?"),
        (["--sweep", "average", "--no-sweep"], "not both"),
        (["--splits", "0"], "--splits must be from 1"),
        (["--test-share", "20"], "such as 0.2"),
    ],
)
def test_bad_flags_exit_2_and_write_nothing(flags, message, tmp_path, capsys):
    config = ["--set", "label=y", "--set", "observed=x", "--set", "costs.a=1"]
    assert main(["evaluate", "--history", "absent", "--output", tmp_path / "out", *config, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
