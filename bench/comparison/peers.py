"""The MPIs, and the command lines that start a job under each."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .rows import Machine

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parent.parent


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    stack: str  # the installation that it belongs to
    options: tuple[str, ...] = ()
    uses_ucx: bool = False
    yields: bool = True  # a waiting rank can be made to give up its core


def mca(**values: str) -> tuple[str, ...]:
    return tuple(word for key, value in values.items() for word in ("--mca", key, value))


# Left alone, Open MPI takes UCX only for Mellanox cards.
UCX = mca(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any")
UCC = mca(coll_ucc_enable="1", coll_ucc_priority="100")

PEERS = (
    Peer("openmpi4", "Open MPI 4.1", "openmpi4"),
    Peer("openmpi5", "Open MPI 5", "openmpi5"),
    Peer("openmpi5-ucx", "Open MPI 5, UCX", "openmpi5", UCX, uses_ucx=True),
    Peer("openmpi5-ucc", "Open MPI 5, UCC", "openmpi5", UCX + UCC, uses_ucx=True),
    Peer("mpich", "MPICH", "mpich", uses_ucx=True, yields=False),
)


@dataclass(frozen=True)
class Build:
    """A build of Convoy, and the MPI that it was configured with."""

    program: Path
    launcher: str
    stack: str


def open_build(directory: Path) -> Build:
    program = directory.resolve() / "bin" / "convoy-bench"
    if not program.exists():
        raise SystemExit(f"compare: there is no {program}")
    script = 'unset MPIRUN; source "$0/environment.sh"; echo "$MPIRUN"; "$MPIRUN" --version'
    launcher, version = subprocess.check_output(
        ["bash", "-c", script, directory], text=True
    ).splitlines()[:2]
    if "HYDRA" in version:
        return Build(program, launcher, "mpich")
    return Build(program, launcher, "openmpi4" if ") 4." in version else "openmpi5")


def make_build(stack: str) -> Build:
    directory = SOURCE / "build" / "compare" / stack
    print(f"Building in {directory}", flush=True)
    if subprocess.run([HERE / "build", stack, directory], check=False).returncode != 0:
        raise SystemExit(f"compare: cannot build against {stack}; --peers can leave it out")
    return open_build(directory)


def host_list(machine: Machine) -> str:
    return ",".join(f"host{number + 1}" for number in range(machine.ranks))


def open_mpi_options(stack: str, machine: Machine) -> list[str]:
    options = ["--allow-run-as-root", "--oversubscribe"]
    options += ["--bind-to", "none" if machine.networked or machine.crowded else "core"]
    if machine.crowded or machine.busy:
        # Open MPI chooses this by itself, but only where it can see that cores are short.
        options += mca(mpi_yield_when_idle="1")
    if machine.networked:
        flag, prefix = ("--mca", "plm_rsh") if stack == "openmpi4" else ("--prtemca", "plm_ssh")
        options += [flag, f"{prefix}_agent", str(HERE / "on-core")]
        options += [flag, f"{prefix}_no_tree_spawn", "1", "--host", host_list(machine)]
    return options


def mpich_options(machine: Machine) -> list[str]:
    if not machine.networked:
        return [] if machine.crowded else ["-bind-to", "core"]
    agent = ["-launcher", "rsh", "-launcher-exec", str(HERE / "on-core")]
    return [*agent, "-iface", "bridge0", "-hosts", host_list(machine)]


def job_command(peer: Peer, build: Build, machine: Machine, seconds: int) -> list[str]:
    """What starts convoy-bench, and ends it after so many seconds."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
    command = [str(SOURCE / "scripts" / "isolated")]
    if machine.networked:
        network = (machine.ranks, machine.link_rate, machine.cards, machine.delay_us)
        command += [str(HERE / "with-hosts"), *map(str, network)]
    command += ["env", f"CORES={' '.join(cores)}", "UCX_LOG_FILE=stderr"]
    if machine.networked and peer.uses_ucx:
        # The hosts share a kernel, so UCX is given no chance to copy from process to process.
        command += ["UCX_TLS=tcp,self"]
    if machine.delay_us:
        # The launcher keeps the short way.
        choices = ("CONVOY_INTERFACES", "UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include")
        command += [f"{variable}=far" for variable in choices]
    if machine.busy:
        command += [str(HERE / "with-load")]
    if machine.crowded:
        command += ["taskset", "--cpu-list", ",".join(cores)]
    command += ["timeout", "--kill-after=5", str(seconds), build.launcher]
    if peer.stack == "mpich":
        command += mpich_options(machine)
    else:
        command += open_mpi_options(peer.stack, machine)
    return [*command, *peer.options, "-n", str(machine.ranks), str(build.program)]
