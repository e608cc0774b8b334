"""One forest on one core: leaf bit masks in NumPy, beside LightGBM and lleaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.bench import Bench
from benchmarks.lightgbm_trees import lightgbm_text
from benchmarks.timing import Work, race, ratio, require
from cate_spark.core.arrays import Floats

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
    logits: dict[str, Floats] = {}

    def by_masks() -> None:
        unbinned = (replace(batch, _codes=[]) for batch in batches)
        logits["masks"] = np.concatenate([model.classifier.logits(b, b.held)[:, 0] for b in unbinned])

    def by(name: str, predict: Callable[[Floats], object]) -> Work:
        return lambda: logits.update({name: np.concatenate([np.asarray(predict(m)) for m in matrices])})

    ours, slow, quick = race(
        {
            f"leaf masks, {booster.num_trees()} trees": by_masks,
            "LightGBM": by("LightGBM", lambda matrix: booster.predict(matrix, raw_score=True, num_threads=1)),
            "lleaves": by("lleaves", lambda matrix: compiled.predict(matrix, n_jobs=1)),
        },
        laps=5,
    )
    require(np.ptp(list(logits.values()), axis=0).max() < 1e-9, "the log odds")
    ratio("LightGBM / leaf masks", slow / ours)
    ratio("lleaves / leaf masks", quick / ours)
