"""A Spark driver in a process of its own, which can have another Python, more jars, and be killed.

Run as a program, this file is that driver. It takes a request on each line, and answers on a line.
"""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Driver:
    def __init__(self, python, settings, folder, variables):
        folder.mkdir()
        (folder / "spark-defaults.conf").write_text("".join(f"spark.{k} {v}\n" for k, v in settings.items()))
        self._log = folder / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [python, __file__],
                cwd=folder,
                env=variables | {"SPARK_CONF_DIR": str(folder), "PYTHONPATH": str(ROOT)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def __call__(self, *argv, expect=0):
        """As the `cate` fixture."""
        self.start(*argv)
        code, printed = self.answer()
        assert code == expect, printed
        return printed

    def start(self, *argv):
        print(json.dumps(list(map(str, argv))), file=self.process.stdin, flush=True)

    def sql(self, query):
        print(json.dumps(query), file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self._log.read_text()
        return json.loads(line)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def serve():
    from cate_spark.cli import main
    from cate_spark.spark.session import spark_session

    with spark_session() as spark:
        for request in map(json.loads, sys.stdin):
            if isinstance(request, str):
                answer = spark.sql(request).collect()
            else:
                with (
                    contextlib.redirect_stdout(io.StringIO()) as printed,
                    contextlib.redirect_stderr(printed),
                ):
                    answer = main(request), printed.getvalue()
            print(json.dumps(answer, default=str), flush=True)


if __name__ == "__main__":
    serve()
