"""The statistics of each vendor's file that is new tonight, so that the gates can judge it by itself.

Among a whole night's records, one bad file would hide behind the good ones and behind the data of earlier nights.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.data.cell_tables import cells_of, is_not_null, is_true
from cate_spark.ledger.answers import LACKING_FLAGS, TONIGHT, AnswerReader
from cate_spark.ledger.orders import HIT, NO_HIT
from cate_spark.nightly.scale import count_sizes
from cate_spark.nightly.stats import RunStats

FileCounts = Counter[
    tuple[int, str, Any]
]  # by the file's number, a field of RunStats, and a key of that field


def count_new_files(reader: AnswerReader, answers: pa.Table) -> FileCounts:
    """Returns the counts of the answers that come from a vendor's file that no earlier run has read."""
    counts, files = FileCounts(), answers["file"].to_numpy()
    for file in np.unique(files[answers["content_read"].to_numpy() == TONIGHT]).tolist():
        rows = answers if (files == file).all() else answers.filter(files == file)
        for field, own in vars(_file_stats(reader, rows)).items():
            counts.update({(file, field, key): count for key, count in own.items() if count})
    return counts


def stats_by_file(counts: FileCounts) -> dict[int, RunStats]:
    """Returns each file's statistics, by its number."""
    by_file = defaultdict[int, RunStats](RunStats)
    for (file, field, key), count in counts.items():
        getattr(by_file[file], field)[key] = count
    return dict(sorted(by_file.items()))


def with_sums(named: Iterable[tuple[str, str, RunStats]]) -> Iterator[tuple[str, RunStats]]:
    """Yields a description and the statistics of each (product, name, statistics), then those of each product's files.

    The sums are for a vendor that sends many files, each too small to judge.
    """
    totals, sizes = defaultdict[str, RunStats](RunStats), Counter[str]()
    for product, name, stats in named:
        yield f"the file {name} of {product!r}", stats
        totals[product].add(stats)
        sizes[product] += 1
    yield from (
        (f"the new files of {product!r}", totals[product]) for product in totals if sizes[product] > 1
    )


def _file_stats(reader: AnswerReader, rows: pa.Table) -> RunStats:
    stats, faults, event = RunStats(), rows["fault"].drop_null(), rows["event"].to_numpy()
    stats.rows.update(accepted=len(rows) - len(faults), rejected=len(faults))
    stats.vendor_faults.update(faults.to_pylist())
    is_readable = ~is_not_null(rows["fault"].combine_chunks())
    hits = rows.filter(is_readable & (event == HIT))
    cells, columns = cells_of(hits), reader.encoder.columns
    lacking = {name for name, flags in cells_of(hits, LACKING_FLAGS).items() if is_true(flags).any()}
    # With no status to tell of no-hits, a file that is blank throughout is a dead feed like any other.
    is_all_blank = not (len(hits) or reader.has_status)
    holders = int((is_readable & (event == NO_HIT)).sum()) if is_all_blank else len(hits)
    values, start = [np.zeros(0)] * len(columns), 0
    for place, column in enumerate(columns):
        if column.name in cells.keys() - lacking:
            values[place] = column.read(cells[column.name])[0]
            stats.holders[column.name] = holders
            stats.filled[column.name] = int(np.count_nonzero(values[place] == values[place]))
            stats.bins.update(dict(enumerate(column.coarse_counts(values[place], len(hits)).tolist(), start)))
        start += column.coarse_bins
    stats.sizes = count_sizes(columns, values, [stats.filled[column.name] for column in columns])
    return stats
