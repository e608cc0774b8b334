"""Which versions did the work, for the model's card and the night's manifest."""

from __future__ import annotations

import platform
import sys

from cate_spark import __version__


def library_versions() -> dict[str, str]:
    # Read from the modules: on a cluster, pyspark is on the path but is no installed distribution.
    names = ("pyspark", "numpy", "pandas", "pyarrow", "sklearn", "lightgbm")
    loaded = {name: sys.modules[name].__version__ for name in names if name in sys.modules}
    return {"cate_spark": __version__, "python": platform.python_version(), **loaded}
