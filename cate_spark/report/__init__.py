"""Results in, HTML out. Each page is one offline file, with no scripts."""

from cate_spark.report.evaluation import evaluation_page
from cate_spark.report.model import model_page
from cate_spark.report.night import night_page

__all__ = ["evaluation_page", "model_page", "night_page"]
