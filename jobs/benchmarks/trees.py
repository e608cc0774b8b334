"""One forest on one core: in NumPy, and in numba if it is installed, beside LightGBM and lleaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.bench import Bench
from benchmarks.lightgbm_trees import lightgbm_text
from benchmarks.timing import Work, race, ratio, require
from cate_spark.arrays import Floats
from cate_spark.model.trees.forest import Forest, KernelKind, compiled_kernel
from cate_spark.model.trees.leaf_masks import LeafMasks

_BATCH_ROWS = 32_768


def trees(bench: Bench, rows: int) -> None:
    """The same trees on one core, beside LightGBM and lleaves. Our time includes binning."""
    import lightgbm
    import lleaves

    model = bench.model()
    file = bench.folder / "trees.txt"
    file.write_text(lightgbm_text(model))
    booster, compiled = lightgbm.Booster(model_file=file), lleaves.Model(str(file))
    compiled.compile(raw_score=True)

    tables = bench.portfolio.records(rows, first_id=1, holding=0.5).to_batches(_BATCH_ROWS)
    batches = [model.encoder.encode(dict(zip(t.schema.names, t.columns, strict=True)))[0] for t in tables]
    matrices = [np.ascontiguousarray(batch.values.T) for batch in batches]
    forest, offset = model.classifier.scorer, model.classifier.offset
    assert isinstance(forest, Forest)
    logits: dict[object, Floats] = {}

    def by_kernel(kernel: KernelKind) -> Work:
        def work() -> None:
            unbinned = (replace(batch, _codes=[]) for batch in batches)
            logits[kernel] = (
                np.concatenate([forest.logits(b, b.held, kernel)[:, 0] for b in unbinned]) + offset
            )

        work()  # compiles it, as lleaves was, before the clock starts
        return work

    def by(name: str, predict: Callable[[Floats], object]) -> Work:
        return lambda: logits.update({name: np.concatenate([np.asarray(predict(m)) for m in matrices])})

    ours = {
        name: by_kernel(kernel)
        for name, kernel in [("NumPy", LeafMasks), ("numba", compiled_kernel())]
        if kernel
    }
    theirs = {
        "LightGBM": by("LightGBM", lambda matrix: booster.predict(matrix, raw_score=True, num_threads=1)),
        "lleaves": by("lleaves", lambda matrix: compiled.predict(matrix, n_jobs=1)),
    }
    print(f"  {booster.num_trees()} trees")
    seconds = dict(zip(ours | theirs, race(ours | theirs, laps=21), strict=True))
    require(np.ptp(list(logits.values()), axis=0).max() < 1e-9, "the log odds")
    for rival, own in product(theirs, ours):
        ratio(f"{rival} / ours in {own}", seconds[rival] / seconds[own])
