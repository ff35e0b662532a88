"""The convoy command that the package carries."""

import json
import sys
import sysconfig
from pathlib import Path

import convoy
from support import mpirun, output_of, started

# Where pip puts it with --target, or else in an environment.
FOLDERS = [Path(convoy.__file__).parents[1] / "bin", Path(sysconfig.get_path("scripts"))]
COMMAND = [
    next((folder for folder in FOLDERS if (folder / "convoy").exists()), FOLDERS[0]) / "convoy"
]


def test_it_has_the_packages_version():
    for command in COMMAND, [sys.executable, "-m", "convoy"]:
        assert convoy.__version__ in output_of([*command, "--version"])


def test_status_shows_a_job_and_has_its_own_exit_status(tmp_path):
    status = [*COMMAND, "status", "--json", f"file:{tmp_path / 'job'}"]
    with convoy.create(address_file=tmp_path / "job", name="founder"):
        assert [member["name"] for member in json.loads(output_of(status))["members"]] == [
            "founder"
        ]
    with started([*COMMAND, "diagnose"]) as process:
        assert process.wait() == 2


def test_the_doctor_finds_its_mpi_module_in_the_package():
    # The build may have been installed too, and its module must not stand in.
    output = output_of([*mpirun(2), "env", "LD_DEBUG=files", *COMMAND, "doctor"])
    assert f"calling init: {convoy.__path__[0]}/libconvoy-doctor.so" in output
