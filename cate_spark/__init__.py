"""Learn which data is worth buying for whom, and plan the purchases in a nightly Spark job."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cate_spark.errors import CateError, ConfigError, DataError
    from cate_spark.local import LocalModel, load
    from cate_spark.ml import CateClassifier, CateModel, CateRegressor
    from cate_spark.selection.ensemble.transformer import GreedyEnsembleSelector

__version__ = "3.0.0"
__all__ = [
    "CateClassifier",
    "CateError",
    "CateModel",
    "CateRegressor",
    "ConfigError",
    "DataError",
    "GreedyEnsembleSelector",
    "LocalModel",
    "load",
]

# Imported on first use, or every scoring worker would import scikit-learn, and `load` would import Spark.
# setup.py also runs this file for its version, before the package can be imported.
_LAZY_MODULES = dict.fromkeys(["CateError", "ConfigError", "DataError"], "cate_spark.errors") | {
    "CateClassifier": "cate_spark.ml",
    "CateModel": "cate_spark.ml",
    "CateRegressor": "cate_spark.ml",
    "GreedyEnsembleSelector": "cate_spark.selection.ensemble.transformer",
    "LocalModel": "cate_spark.local",
    "load": "cate_spark.local",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'cate_spark' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
