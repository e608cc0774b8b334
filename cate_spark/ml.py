"""The pyspark.ml interface: the Estimators `CateClassifier` and `CateRegressor`, and the `CateModel` that they fit.

A product is paid data, such as a bureau pull. Bands are the decisions or rate tiers into which a score is cut, and the
incumbent is the user's approved model, whose decisions are to be reproduced with less data. `train` and `score` are
commands of the command line. Saved pipelines hold this module's path, so the classes never move.
"""

from __future__ import annotations

import json
import os
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.config.operations import Gates, Operations
from cate_spark.config_file.config import Config, load_config
from cate_spark.config_file.controls import stated_controls
from cate_spark.config_file.schema import written_out
from cate_spark.errors import ConfigError, DataError, did_you_mean
from cate_spark.evaluation.rules import read_under_rules
from cate_spark.local import LocalModel
from cate_spark.model.columns import COUNT_COLUMNS, DECISION_COLUMNS, PLAN_COLUMNS, PRODUCTS_HIT
from cate_spark.model.reasons import reason_names
from cate_spark.policy.overrides import OverrideList
from cate_spark.registry.store import ModelStore, pack, unpack
from cate_spark.spark import frames
from cate_spark.spark.active_session import through_active_session
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.shipping import ship_package
from cate_spark.spark.tables import from_frame
from cate_spark.training import pipeline, promotion

Self = TypeVar("Self", bound="_CateParams")

_OUTPUT_COLUMNS = {  # the default value of each parameter that names an output column
    "raw_prediction_col": "rawPrediction",
    "probability_col": "probability",
    "prediction_col": "prediction",
    "cluster_col": "cluster",
    "status_col": "status",
    "products_used_col": "products_used",
    "decision_col": "decision",
    "decided_by_col": "decided_by",
    "incumbent_score_col": "incumbent_score",
    "products_hit_col": PRODUCTS_HIT,
    "expected_frequency_col": "expected_frequency",
    "pure_premium_col": "pure_premium",
    "premium_col": "premium",
}
_CONFIG_KEYS = {  # the config key that each parameter sets
    "id_col": "id",
    "label_col": "label.column",
    "positive": "label.positive",
    "time_on_risk_col": "label.time_on_risk",
    "amount_col": "label.amount",
    "amount_cap": "label.amount_cap",
    "observed_cols": "observed",
    "categorical_cols": "categorical",
    "budget": "budget.per_record",
    "max_products": "budget.max_products",
}
_PARAMS_NAMED_AS_KEYS = (
    "costs", "products", "clusters", "selector", "classifier", "fill", "rounds", "seed", "bands", "incumbent",
    "reasons", "monotone", "pricing",
)  # fmt: skip
_FOLD_COLUMN = re.compile(r"(CrossValidator|TrainValidationSplit)_\w+_rand")  # tuning leaves it in the data


def _param(name: str, doc: str) -> Param:
    return Param(Params._dummy(), name, doc, typeConverter=_to_json_value)


def _to_json_value(value: Any) -> Any:
    """Returns a parameter's value in plain Python types, because Params are saved as JSON."""

    def simplify(inner: Any) -> Any:
        if isinstance(inner, np.generic | np.ndarray | pd.Index):
            return inner.tolist()
        if isinstance(inner, pd.Series):
            return inner.to_dict()
        return float(inner) if isinstance(inner, Decimal) else os.fspath(inner)

    return value if isinstance(value, str) else json.loads(json.dumps(value, default=simplify))


class _CateParams(Params, DefaultParamsReadable, DefaultParamsWritable):
    """The parameters that the estimator hands on to its model. An output column named "" is left out."""

    raw_prediction_col = _param("raw_prediction_col", "output: the same vector as probability_col")
    probability_col = _param("probability_col", "output: a vector of each class's probability")
    prediction_col = _param("prediction_col", "output: the predicted class, or the frequency")
    cluster_col = _param("cluster_col", "output: the record's cluster")
    status_col = _param("status_col", "output: final, provisional or rejected")
    products_used_col = _param("products_used_col", "output: the products held, with commas between them")
    decision_col = _param("decision_col", "output, with bands: the record's band")
    decided_by_col = _param("decided_by_col", "output, with an incumbent: what its result rests on")
    incumbent_score_col = _param(
        "incumbent_score_col", "output, with an incumbent: its score, exact or estimated"
    )
    products_hit_col = _param("products_hit_col", "output, with reasons: the products that returned data")
    expected_frequency_col = _param(
        "expected_frequency_col", "output, for counts: claims per unit of time on risk"
    )
    pure_premium_col = _param("pure_premium_col", "output, for counts with amounts: their expected cost")
    premium_col = _param("premium_col", "output, with a rating plan: the premium, once the record is final")
    reason_prefix = _param("reason_prefix", "output, with reasons: each one's rank is added to this name")
    handle_invalid = _param("handle_invalid", "for a row that cannot be read: error, or keep")

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(handle_invalid="error", reason_prefix="reason_", **_OUTPUT_COLUMNS)
        self.setParams(**params)

    def setParams(self: Self, **params: Any) -> Self:
        """Sets `params`, which are any of the constructor's keywords, and returns this same object."""
        known = [param.name for param in self.params]
        if unknown := [name for name in params if name not in known]:
            hint = did_you_mean(unknown[0], known) or " Other config keys go in `config`."
            raise TypeError(f"{type(self).__name__} has no parameter {unknown[0]!r}.{hint}")
        return self._set(**params)

    def _is_strict(self) -> bool:
        """Returns whether a row that cannot be read stops the job."""
        choice = self.getOrDefault(self.handle_invalid)
        if choice not in ("error", "keep"):
            raise ConfigError(f"handle_invalid must be 'error' or 'keep' (it is {choice!r}).")
        return choice == "error"


class _CateEstimator(Estimator, _CateParams):
    """The parameters and the training that the classifier and the regressor share."""

    _PREDICTS_COUNTS = False

    config = _param("config", "a dict of config keys, or the path of a config file")
    id_col = _param("id_col", "the column that names a record in plans")
    label_col = _param("label_col", "the label; by default, the config's or `label`")
    observed_cols = _param("observed_cols", "the columns that every record has for free")
    categorical_cols = _param("categorical_cols", "number columns that hold codes")
    costs = _param("costs", "{column: price}, where '*' prices every column with no other role")
    products = _param("products", "{name: {'price': ..., 'columns': [...]}}")
    budget = _param("budget", "the most that one record may spend, or a dict of the config's budgets")
    max_products = _param("max_products", "the most products for one record, or 'auto'")
    clusters = _param("clusters", "how many clusters, or 'auto'")
    selector = _param("selector", "a selector's name, or a dict of its name and options")
    classifier = _param("classifier", "a classifier's name, or a dict of its name and options")
    rounds = _param("rounds", "how often one record may go to vendors")
    seed = _param("seed", "the random seed")
    bands = _param("bands", "{'labels': [...], 'cutoffs': [...]}")
    incumbent = _param("incumbent", "a dict of the config's keys under `incumbent`")
    reasons = _param("reasons", "a dict of the config's keys under `reasons`")
    monotone = _param("monotone", "{column: 'up' or 'down'}")

    def _fit(self, dataset: DataFrame) -> CateModel:
        """Returns a CateModel trained on the dataset of historical records."""
        config = self._config()
        spec = config.training_spec()
        if spec.has_counts != self._PREDICTS_COUNTS and not spec.has_rating_plan:
            kind, other = ("a count", "CateRegressor") if spec.has_counts else ("no count", "CateClassifier")
            raise ConfigError(f"The config's label is {kind}, so it needs {other}.")
        self._is_strict()  # refuses a bad `handle_invalid` before the training, not after
        source = from_frame(dataset.drop(*filter(_FOLD_COLUMN.fullmatch, dataset.columns)))
        spec = spec.resolve(source.columns)
        operations = config.operations_for(spec)
        ship_package(dataset.sparkSession)
        with unwrap_worker_errors():
            trained = pipeline.train(read_under_rules(source, spec, operations.controls), operations.gates)
        model = CateModel(trained=pack(promotion.with_controls(trained, operations.controls)))
        return self._copyValues(model)

    def _config(self) -> Config:
        """Returns the `config` parameter, with the other parameters as its overrides."""
        given = {param.name: value for param, value in self.extractParamMap().items() if value is not None}
        base = given.get("config", {})
        document = load_config(base).document if isinstance(base, str) else base
        if not isinstance(document, dict):
            raise ConfigError(f"config must be a dict of config keys, or a file's path (it is {base!r:.60}).")
        values = {key: given[name] for name, key in _CONFIG_KEYS.items() if name in given}
        values |= {name: given[name] for name in _PARAMS_NAMED_AS_KEYS if name in given}
        if isinstance(given.get("budget"), dict):
            budgets = values.pop("budget.per_record")
            values = {f"budget.{key}": value for key, value in budgets.items()} | values
        overrides = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        incumbent = given.get("incumbent") or document.get("incumbent")
        default = {} if incumbent else {"label": "label"}
        label = written_out("label", (default | document).get("label")) or {}
        if self._PREDICTS_COUNTS and not (isinstance(incumbent, dict) and incumbent.get("rating_plan")):
            document = document | {"label": {"kind": "count"} | label}
        return Config(default | document, tuple(overrides))


class CateClassifier(_CateEstimator):
    """An Estimator that learns which products to buy for whom, and a classifier that scores with any subset of them.

    >>> CateClassifier(observed_cols=["age"], costs={"income": 4}, label_col="y", budget=5).fit(history)

    Parameters
    ----------
    config : dict or str, optional
        Any keys of the config, or the path of a config file. The other parameters override it.
    id_col : str, optional
        The column that identifies a record in the orders that `CateModel.plan` returns.
    label_col : str, optional
        The label. By default the config's, or else "label".
    positive : value or list, optional
        The label's values that are to be predicted.
    observed_cols : list of str
        The columns that every record has for free.
    categorical_cols : list of str, optional
        Number columns that hold codes.
    costs : dict, optional
        The price of each column that is sold alone. The key "*" prices every column with no other role.
    products : dict, optional
        Columns that are sold together, as {name: {"price": ..., "columns": [...]}}.
    budget : float or dict, optional
        The most that one record may spend, or a dict of the config's budgets.
    max_products : int or "auto", optional
        The most products for one record.
    clusters : int or "auto", optional
        The number of clusters of similar records, for each of which products are chosen separately.
    selector, classifier : str or dict, optional
        The method that chooses products, and the one that predicts: a name, or a dict of its `name` and its options.
    fill : {"missing", "zero", "mean"}, optional
        The value imputed for data that is not bought.
    rounds : int, optional
        How many times in turn products may be ordered for one record, from 1 to 3.
    seed : int, optional
        The random seed.
    bands : dict, optional
        Decisions or rate tiers, as {"labels": [...], "cutoffs": [...]}.
    incumbent : dict, optional
        Your approved model, as {"scorecard": path} or {"score_column": name}. No label is then needed.
    reasons : dict, optional
        Reasons for adverse decisions, as {"top": 4, "for": [...], "codes": {column: text}}.
    monotone : dict, optional
        The columns with which the probability may only go "up", or only "down".
    raw_prediction_col, probability_col, prediction_col, cluster_col, status_col, products_used_col : str
        The names of the columns that `transform` adds. A column named "" is left out.
    decision_col, decided_by_col, incumbent_score_col : str
        The names of the columns that `bands` and `incumbent` add.
    products_hit_col, reason_prefix : str
        The names of the columns that `reasons` adds. A reason's name is the prefix and its rank, as in `reason_1`.
    handle_invalid : {"error", "keep"}
        Whether a row that cannot be read stops the job, or gets the status `rejected`.
    """

    positive = _param("positive", "the label's value, or values, to be predicted")
    fill = _param("fill", "what stands for data that is not bought: missing, zero or mean")


class CateRegressor(_CateEstimator):
    """An Estimator that learns which products to buy for whom, and a claim frequency from any subset of them.

    >>> CateRegressor(observed_cols=["age"], costs={"points": 9}, label_col="n", time_on_risk_col="years").fit(history)

    Parameters
    ----------
    config : dict or str, optional
        Any keys of the config, or the path of a config file. The other parameters override it.
    id_col : str, optional
        The column that identifies a record in the orders that `CateModel.plan` returns.
    label_col : str, optional
        The count of claims. By default the config's, or else "label".
    time_on_risk_col : str, optional
        How long each record was on risk. It is never an input, and frequencies are per unit of it.
    amount_col : str, optional
        What each record's claims cost in all. With it, `transform` adds the pure premium.
    amount_cap : float, optional
        The most that one claim counts for.
    pricing : dict, optional
        What a better price is worth, as {"price_elasticity": 4, "conversion": 0.15}.
    incumbent : dict, optional
        Your filed rates, as {"rating_plan": path, "base_rate": 412}. They set the premium, and need no label.
    observed_cols : list of str
        The columns that every record has for free.
    categorical_cols : list of str, optional
        Number columns that hold codes.
    costs : dict, optional
        The price of each column that is sold alone. The key "*" prices every column with no other role.
    products : dict, optional
        Columns that are sold together, as {name: {"price": ..., "columns": [...]}}.
    budget : float or dict, optional
        The most that one record may spend, or a dict of the config's budgets.
    max_products : int or "auto", optional
        The most products for one record.
    clusters : int or "auto", optional
        The number of clusters of similar records, for each of which products are chosen separately.
    selector, classifier : str or dict, optional
        The method that chooses products, and the one that predicts: a name, or a dict of its `name` and its options.
    rounds : int, optional
        How many times in turn products may be ordered for one record, from 1 to 3.
    seed : int, optional
        The random seed.
    bands : dict, optional
        Decisions or rate tiers, as {"labels": [...], "cutoffs": [...]}.
    reasons : dict, optional
        Reasons for adverse decisions, as {"top": 4, "for": [...], "codes": {column: text}}.
    monotone : dict, optional
        The columns with which the frequency may only go "up", or only "down".
    prediction_col, expected_frequency_col, pure_premium_col, cluster_col, status_col, products_used_col : str
        The names of the columns that `transform` adds. The first two both hold the frequency. "" leaves one out.
    decision_col : str
        The name of the column that `bands` adds.
    premium_col, decided_by_col : str
        The names of the columns that a rating plan adds. Its prediction is the premium too.
    products_hit_col, reason_prefix : str
        The names of the columns that `reasons` adds. A reason's name is the prefix and its rank, as in `reason_1`.
    handle_invalid : {"error", "keep"}
        Whether a row that cannot be read stops the job, or gets the status `rejected`.
    """

    _PREDICTS_COUNTS = True

    time_on_risk_col = _param("time_on_risk_col", "how long each record was on risk")
    amount_col = _param("amount_col", "what each record's claims cost in all")
    amount_cap = _param("amount_cap", "the most that one claim counts for")
    pricing = _param("pricing", "{'price_elasticity': ..., 'conversion': ...}")


class CateModel(Model, _CateParams):
    """A fitted CateClassifier or CateRegressor, or a version from a model folder.

    It obeys the config's `rules` on purchases and its `overrides`, but does not remember earlier orders.

    Parameters
    ----------
    trained : str
        The model version, as JSON. `fit`, `load` and `from_folder` set it.
    raw_prediction_col, probability_col, prediction_col, cluster_col, status_col, products_used_col : str
        The names of the columns that `transform` adds. A column named "" is left out.
    decision_col, decided_by_col, incumbent_score_col : str
        The names of the columns that `bands` and `incumbent` add.
    expected_frequency_col, pure_premium_col : str
        The names of the columns that a model of counts adds. Its prediction is the frequency too.
    premium_col : str
        The name of the column that a rating plan adds. Its prediction is the premium too.
    products_hit_col, reason_prefix : str
        The names of the columns that `reasons` adds. A reason's name is the prefix and its rank, as in `reason_1`.
    handle_invalid : {"error", "keep"}
        Whether a row that cannot be read stops the job, or gets the status `rejected`.
    """

    trained = _param("trained", "the model version, as JSON")

    @classmethod
    def from_folder(cls, model_dir: object, version: str | None = None) -> CateModel:
        """Returns the named version, or else the live (last promoted) one, from a folder of `train` or `to_folder`.

        Parameters
        ----------
        model_dir : str or path
            The folder of model versions.
        version : str, optional
            A stored version's name.
        """
        with through_active_session():
            return cls(trained=pack(ModelStore(model_dir).open(version).bundle()))

    def to_folder(self, model_dir: object, promote: bool = True) -> str:
        """Stores this model as a version for `score` and `load`, and returns the version's name.

        As with `train`, it takes any `rules`, `overrides`, `budget.nightly` and `orders` it lacks from the live one.

        Parameters
        ----------
        model_dir : str or path
            The folder of model versions. It is made if need be.
        promote : bool
            Whether this version becomes the live one.

        Raises
        ------
        DataError
            If the version is clearly worse than the live one. It is then stored, but not promoted.
        """
        with through_active_session():
            store = ModelStore(model_dir)
        bundle, live = self._part("bundle"), promotion.live_bundle(store)
        if self.version not in store.versions():
            own = Config(stated_controls(bundle.model.controls))
            controls = own.operations_after(live.model if live else None, bundle.model.spec).controls
            store.save(promotion.with_uses_counted(promotion.with_controls(bundle, controls), store))
        if promote and store.live_version() != self.version:
            if objections := promotion.objections(bundle, store, live, Gates()):
                raise DataError(promotion.held_back(self.version, store, objections))
            store.promote(self.version)
        return self.version

    def to_local(self) -> LocalModel:
        """Returns the same model for pandas frames, which needs no JVM."""
        model = self._part("model")
        return LocalModel(model, self.version, Operations(**vars(model.controls)))

    @property
    def version(self) -> str:
        """The name under which this model is stored."""
        return self._part("card").version

    @property
    def classes(self) -> list[Any]:
        """The classes, in the probability vector's order. With an incumbent they are its bands. Counts have none."""
        model = self._part("model")
        return (
            [] if model.spec.has_counts or not model.spec.has_decisions else model.classes.values.to_pylist()
        )

    def plan(self, dataset: DataFrame) -> DataFrame:
        """Returns a row for each product that a record should get and does not hold, as in the `plans/` of `score`.

        `dataset` has the records, with their observed (free) columns and those of any products already bought. A call's
        orders cost at most `budget.nightly`. If that cap is set, the call runs a Spark job at once, to find which
        orders fit within it.
        """
        plans = frames.plans(self._part("model"), dataset, self._is_strict())
        return plans.withColumn("model_version", F.lit(self.version))

    def rejects(self, dataset: DataFrame) -> DataFrame:
        """Returns the rows of `dataset` that `score` would reject, with the column at fault and the cause."""
        return frames.rejects(self._part("model"), dataset)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        """Returns the dataset with the output columns added, such as the prediction and the probability."""
        scored = frames.with_predictions(self._part("model"), dataset, self._is_strict())
        lacking = {*DECISION_COLUMNS, *COUNT_COLUMNS, *PLAN_COLUMNS, PRODUCTS_HIT} - set(scored.columns)
        amount = next((name for name in ("expected_frequency", "premium") if name not in lacking), None)
        lacking |= {"rawPrediction", "probability"} if amount else set()  # as with pyspark's regressors
        outputs = self._output_names(dataset.columns, lacking)
        vector = F.when(F.col("probabilities").isNotNull(), array_to_vector(F.col("probabilities")))
        is_text = scored.schema["prediction"].dataType.typeName() == "string"
        values = {
            "rawPrediction": vector,
            "probability": vector,
            "prediction": F.col("prediction").cast("string" if is_text else "double"),
        }
        if amount:
            values["prediction"] = F.col(amount).cast("double")
        own = (F.col(f"c{index}").alias(name) for index, name in enumerate(dataset.columns))
        added = (values.get(column, F.col(column)).alias(name) for column, name in outputs.items())
        return scored.select(*own, *added)

    def _output_names(self, present: list[str], lacking: set[str]) -> dict[str, str]:
        """Returns {default name: chosen name} for each output column that is wanted and is not among the `lacking`."""
        wanted = [(key, c, self.getOrDefault(key)) for key, c in _OUTPUT_COLUMNS.items() if c not in lacking]
        if prefix := self.getOrDefault("reason_prefix"):
            model = self._part("model")
            reasons = reason_names(model.spec, OverrideList(model.spec, model.controls.overrides))
            wanted += [("reason_prefix", c, f"{prefix}{rank}") for rank, c in enumerate(reasons, 1)]
        taken = {name.lower() for name in present}
        for key, _, name in wanted:
            if name and name.lower() in taken:
                raise ConfigError(
                    f"The output column {name!r} is there already. Set {key} to another name, or to '' to "
                    "leave it out."
                )
            taken.add(name.lower())
        return {column: name for _, column, name in wanted if name}

    def _part(self, name: str) -> Any:
        """Returns the "model", the "card" (its model card) or the whole "bundle" from the `trained` parameter."""
        if not self.isSet(self.trained):
            raise ConfigError("This CateModel is empty. Get one from `fit`, `load` or `from_folder`.")
        return _unpack_once(self.getOrDefault(self.trained), name)


@lru_cache(maxsize=4)
def _unpack_once(text: str, part: str) -> Any:
    """Returns the "model", the "card" or the whole "bundle" in a text from `pack`."""
    return getattr(unpack(text), part)()
