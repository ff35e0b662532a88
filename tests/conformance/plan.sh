# shellcheck shell=bash
# Which runs of the conformance suite a path gets: numbers of ranks, and MPI's thread levels.

# shellcheck source=tests/support/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/lib.sh"

# suite NAME RANKS ARGUMENT...
suite() {
    check "$CONVOY_PATHS: $1" mpi_run "$2" "$BUILD/bin/conformance" "${@:3}"
}

# check_path PATH
check_path() {
    export CONVOY_PATHS=$1
    suite "1 rank" 1
    suite "2 ranks" 2 --thread-level funneled
    suite "3 ranks" 3 --thread-level multiple
    suite "4 ranks" 4 --thread-level serialized
    suite "7 ranks" 7
    suite "MPI_THREAD_SINGLE" 3 --thread-level single init.

    # Above eight ranks the collectives use other algorithms.
    suite "9 ranks" 9 send.every_pair allreduce.sizes allreduce.same_bits broadcast.roots \
        parts.roots parts.sizes parts.cuts list.mixed_dtypes scan.sums displacement.any_order \
        collective.outstanding mismatch.broadcast mismatch.counts commit.no_in_mid_step
    suite "11 ranks" 11 allreduce.random allreduce.rounds_once collective.barrier \
        parts.dtypes parts.shuffled_groups mismatch.allreduce mismatch.parts commit.retire \
        scan.pairs scan.truths counter.straggler
}
