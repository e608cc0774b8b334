import logging

import pytest

from cate_spark.evaluation.split_tests import Progress


def test_the_time_left_weighs_each_step_by_what_it_took(caplog):
    now, seconds = [0], {"fitting": 540, "testing": 60}
    progress = Progress(3, list(seconds), lambda: now[0])
    with caplog.at_level(logging.INFO):
        for split in range(3):
            for name in seconds:
                with progress.step(split, name):
                    now[0] += seconds[name]
    assert caplog.messages[0] == "Split 1 of 3: fitting"
    assert caplog.messages[2:] == [
        "Split 2 of 3: fitting (about 20 min left)",
        "Split 2 of 3: testing (about 11 min left)",
        "Split 3 of 3: fitting (about 10 min left)",
        "Split 3 of 3: testing (under a minute left)",
    ]


def test_a_cancelled_evaluation_takes_no_further_step():
    progress = Progress(1, ["fitting"])
    progress.cancel()
    with pytest.raises(InterruptedError), progress.step(0, "fitting"):
        pass
