"""Builds the Python package. configure and make build the libraries and command that it carries.

CONVOY_CONFIGURE  options for configure, such as "--with-ucx=/opt/ucx"
CONVOY_BUILD      a directory that is configured already, to use instead
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent


def read_version() -> str:
    script = (SOURCE / "configure.ac").read_text()
    return script.partition("AC_INIT([Convoy], [")[2].partition("]")[0]


def configure(directory: Path) -> Path:
    options = shlex.split(os.environ.get("CONVOY_CONFIGURE", ""))
    if not (shutil.which("mpicc") or "MPICC" in os.environ):
        options.insert(0, "--without-mpi")  # a later --with-mpi wins
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run([SOURCE / "configure", *options], cwd=directory, check=True)
    return directory


class BuildWithMake(build_ext):
    def run(self) -> None:
        build = Path(os.environ.get("CONVOY_BUILD") or configure(Path(self.build_temp)))
        jobs = len(os.sched_getaffinity(0))
        make = ["make", f"--jobs={jobs}", f"PYTHON={sys.executable}", "python-libraries"]
        subprocess.run(make, cwd=build, check=True)
        package = Path(self.get_ext_fullpath("convoy._core")).parent
        shutil.copytree(build / "lib/python", package, dirs_exist_ok=True)


# setuptools would keep its files in build/, among those of the C build, and reuse stale ones.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        version=read_version(),
        ext_modules=[Extension("convoy._core", [], py_limited_api=True)],
        cmdclass={"build_ext": BuildWithMake},
        options={"build": {"build_base": scratch}, "bdist_wheel": {"py_limited_api": "cp311"}},
    )
