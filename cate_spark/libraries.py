"""The versions of the libraries in use, which are recorded with each trained model and each nightly run."""

from __future__ import annotations

import platform
import sys

from cate_spark import __version__


def library_versions() -> dict[str, str]:
    """Returns the versions of this package, of Python, and of each main library that has been imported."""
    # Read from the modules: on a cluster, pyspark is on the path but is no installed distribution.
    names = ("pyspark", "numpy", "pandas", "pyarrow", "sklearn", "lightgbm")
    loaded = {name: sys.modules[name].__version__ for name in names if name in sys.modules}
    return {"cate_spark": __version__, "python": platform.python_version(), **loaded}
