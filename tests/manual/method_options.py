"""The descriptions of the selectors, the classifiers and their options, for the config's reference.

An option that is not listed here is described by the comment on its field.
"""

METHODS = {
    "cate": "It buys one basket for each cluster, by greedy conditional information.",
    "ensemble": "It buys one basket for each cluster, by a vote of five filters. It takes classes only.",
    "waterfall": "It buys more only where that could change the decision, in up to `rounds` steps. It takes two "
    "classes, or a count.",
    "borderline": "It buys one basket for everyone, and a second for scores near the cut-off. It takes two classes, "
    "and has no fallbacks and no tiers of exposure.",
    "fixed": "It buys one basket for everyone.",
    "boosting": "It is one forest of boosted trees, which scores a record with any set of products.",
    "logistic": "It is an L2 logistic regression on standardised numbers and indicators, or for a count a Poisson "
    "regression. `glm` and `poisson` are other names for it.",
    "svm": "It is an RBF support vector machine, calibrated on held-out margins, as in the CATE paper.",
}
_BASKETS = "How many candidate baskets it weighs, from 8 to 512."
_BALANCED = "Whether the classes are weighed equally while fitting."
_PENALTY = "The penalty, which is the inverse of scikit-learn's `C`."
OPTIONS = {
    "cate.redundancy": "Whether a column's overlap with those already known is their mean or their sum.",
    "cate.significance": "Whether information is corrected for its bias, and only what passes a test is bought.",
    "cate.review": "Whether out-of-fold predictions choose among the leading baskets.",
    "cate.relevance_weight": "The weight of a column's information on the label.",
    "cate.redundancy_weight": "The weight of its overlap with the known columns.",
    "cate.complementarity_weight": "The weight of that overlap within each class.",
    "cate.price_weight": "If it is set, picks go by gain less this times the price, as in the paper, and not by gain "
    "per price.",
    "cate.min_class_rows": "A cluster with fewer claims, or rows of its second largest class, takes the pooled plan.",
    "ensemble.preset": "`published` has the authors' slower settings.",
    "ensemble.search": "`greedy` makes one pass over each parameter of the vote.",
    "ensemble.subset_size": "The columns that each filter keeps. Left out, it is twice the square root of "
    "their number.",
    "ensemble.min_class_rows": "A cluster with fewer sampled rows of its second largest class takes the pooled plan.",
    "waterfall.baskets": _BASKETS,
    "waterfall.smoothing": "How much neighbouring ranges of the score share their evidence. At 0 they do not.",
    "waterfall.exposure_tiers": "The most ranges of `decision.exposure` that get rules of their own, up to 20.",
    "waterfall.router": "What its rules test: the score, or segments of the columns in hand. `auto` takes segments for "
    "a count or a rating plan, and with classes for the first round if held-out records clearly favour them.",
    "waterfall.segments": "The most segments in one step, from 2 to 61.",
    "borderline.baskets": _BASKETS,
    "fixed.basket": "Whether it is the best basket within the budgets, or a random one.",
    "fixed.draw": "Which random basket it is.",
    "boosting.trees": "The most boosting rounds. It stops early.",
    "boosting.leaves": "The most leaves of one tree, from 2 to 32.",
    "boosting.learning_rate": "The weight of each tree.",
    "logistic.l2": _PENALTY,
    "logistic.balanced": _BALANCED,
    "svm.l2": _PENALTY,
    "svm.gamma": "The RBF kernel's parameter. Left out, it is one over the inputs' total variance.",
    "svm.balanced": _BALANCED,
    "svm.rows": "The most rows that it is fitted on, from 100 up.",
}
