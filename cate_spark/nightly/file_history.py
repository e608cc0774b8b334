"""When each file of vendors' answers was first read, by which a night tells old files from new answers.

The ledger (the record of orders) remembers a vendor's file by its product, name and digest. A correction is a vendor's
file that replaces the answers that stand. A response file has only the statuses of orders, and no digest.
"""

from __future__ import annotations

from typing import NamedTuple

from cate_spark.ledger.answers import TONIGHT
from cate_spark.ledger.commits import FilesRead
from cate_spark.ledger.orders import TIMES_PER_DAY

RESPONSES = "/responses/"  # the ledger's prefix for response files; vendor files get the product's name
CORRECTIONS = "/corrections/"  # and its prefix, before the product's name, for those given as corrections
_APPLIED = "/applied/"  # and its prefix for the digest of a correction, which a vendor's file may then match
_REMEMBERED_DAYS = 365  # how long the ledger remembers a file that is no longer read


class FilePast(NamedTuple):
    """What is known of one of tonight's files. ANSWER_SCHEMA says what each field means."""

    name_read: int
    content_read: int
    copy_read: int
    correction_time: int
    is_new_correction: bool


class FileHistory:
    """The files that earlier runs read. `remembered` has those that the next run is to know, with tonight's added."""

    def __init__(self, earlier: FilesRead, today: int) -> None:
        self._earlier, self._today = earlier, today
        # A correction is remembered only while every run is given it, so that one that is given again applies again.
        self.remembered = {
            name: known
            for name, known in earlier.items()
            if today - known[2] <= _REMEMBERED_DAYS and not name.startswith(CORRECTIONS)
        }
        later_times = (known[1] + 1 for name, known in earlier.items() if name.startswith(_APPLIED))
        self._now = max([today * TIMES_PER_DAY, *later_times])
        latest_first = sorted(earlier.values(), key=lambda known: known[2], reverse=True)
        self._copy_read = {digest: day for digest, _, day in latest_first if digest}

    def read(self, name: str, digest: str) -> FilePast:
        """Returns the past of the file with this name in the ledger, and remembers it unless it has responses."""
        known_digest, name_read, content_read = self._earlier.get(name, (None, TONIGHT, TONIGHT))
        content_read = content_read if digest and digest == known_digest else TONIGHT
        if not name.startswith(RESPONSES):
            self.remembered[name] = [digest, min(name_read, self._today), min(content_read, self._today)]
        time = self._earlier.get(_APPLIED + digest, (None, 0, 0))[1]
        if is_new_correction := name.startswith(CORRECTIONS) and content_read == TONIGHT:
            time, self.remembered[_APPLIED + digest] = self._now, [digest, self._now, self._today]
        return FilePast(
            name_read, content_read, self._copy_read.get(digest, TONIGHT), time, is_new_correction
        )
