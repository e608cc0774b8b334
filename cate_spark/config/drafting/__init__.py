"""A first config for a table, guessed from its first rows and a price list. It needs no Spark."""

from cate_spark.config.drafting.draft import Draft, draft_config
from cate_spark.config.drafting.incumbent import Given
from cate_spark.config.drafting.writing import to_yaml

__all__ = ["Draft", "Given", "draft_config", "to_yaml"]
