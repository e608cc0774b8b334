"""Any verb, for spark-submit: `spark-submit [FLAGS] jobs/cate.py VERB ...`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cate_spark.cli import main

if __name__ == "__main__":
    # spark-submit merges our standard error into its output. spark-submit.sh names a way around that.
    with suppress(KeyError, OSError):
        os.dup2(os.open(os.environ["CATE_SPARK_STDERR"], os.O_WRONLY), 2)
    sys.exit(main())
