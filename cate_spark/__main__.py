import sys

from cate_spark.cli import main

sys.exit(main())
