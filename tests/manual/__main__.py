"""Rewrites the generated reference and the output that the manual's pages show.

    python -m tests.manual              everything
    python -m tests.manual reference    only the reference, which needs no Spark
    python -m tests.manual lender       the reference, and one of the walks in examples.py

The examples' files stay under build/manual/, where `python -m tests.manual.pictures` finds the pages to photograph.
"""

import os
import shutil
import sys

from cate_spark.spark.session import spark_session
from tests.conftest import ROOT
from tests.manual import examples, reference


def rewrite(walks):
    with spark_session():
        for walk in walks:
            shutil.rmtree(folder := ROOT / "build/manual" / walk, ignore_errors=True)
            folder.mkdir(parents=True)
            os.chdir(folder)
            for page in examples.WALKS[walk]:
                examples.rewrite(page)


if __name__ == "__main__":
    for path, text in reference.pages().items():
        (ROOT / path).write_text(text, encoding="utf-8")
    if sys.argv[1:] != ["reference"]:
        rewrite(sys.argv[1:] or examples.WALKS)
