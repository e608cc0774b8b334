"""The waterfall: buy a basket, score again, and buy more only where that could change the decision."""

from cate_spark.selection.waterfall.method import PER_CLUSTER, SAMPLE_ROWS, Options, check, select

__all__ = ["PER_CLUSTER", "SAMPLE_ROWS", "Options", "check", "select"]
