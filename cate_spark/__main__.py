"""The entry point of `python -m cate_spark`."""

import sys

from cate_spark.cli import main

sys.exit(main())
