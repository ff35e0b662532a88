# shellcheck shell=bash
# Starts jobs under Open MPI 4.1 or 5, as any user and with more ranks than cores. MPIRUN names the
# launcher. Options for it may come before COMMAND.

MPIRUN=${MPIRUN:-mpirun}

# Prints Open MPI's major version.
mpi_major_version() {
    "$MPIRUN" --version 2>&1 | sed -nE 's/^.*\(Open(RTE| MPI)\) ([0-9]+)\..*/\2/p'
}

# mpi_run RANKS COMMAND...
mpi_run() {
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "$MPIRUN" --oversubscribe -n "$@"
}

# mpi_run_surviving RANKS COMMAND...
# The job goes on when a rank dies. mpirun then exits 0 whatever happened, so ask each rank.
mpi_run_surviving() {
    if (($(mpi_major_version) >= 5)); then
        mpi_run "$1" --runtime-options recoverable "${@:2}"
    else
        mpi_run "$1" --enable-recovery "${@:2}"
    fi
}
