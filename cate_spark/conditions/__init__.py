"""The Spark SQL conditions of a config's rules, which mean the same with and without Spark."""

from cate_spark.conditions.condition import Condition

__all__ = ["Condition"]
