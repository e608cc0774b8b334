"""The waterfall: buy a basket, score again, and buy more only where that could change the decision."""

from cate_spark.selection.losses import check
from cate_spark.selection.waterfall.method import PER_CLUSTER, SAMPLE_ROWS, select
from cate_spark.selection.waterfall.planner import WaterfallOptions

__all__ = ["PER_CLUSTER", "SAMPLE_ROWS", "Options", "check", "select"]
