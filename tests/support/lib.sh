# shellcheck shell=bash
# What a tests/*/*.test script needs in order to report to tests/run. Source it first.
#
# It sets SOURCE, BUILD, MPIRUN and SCRATCH, a directory that goes when the test does, and brings in
# mpi_run and mpi_run_surviving.

SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=${BUILD:-$SOURCE/build}
# shellcheck source=scripts/lib/environment.sh.in
source "$BUILD/environment.sh" || exit
# shellcheck source=scripts/lib/mpi.sh
source "$SOURCE/scripts/lib/mpi.sh"

# tests/run removes TMPDIR, also after a time-out or when a test sets a trap of its own.
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
export SOURCE BUILD SCRATCH

failed_checks=0

# check NAME COMMAND...
# Passes if COMMAND, a program or a function, succeeds. Its output is shown if it fails. It runs in
# this shell, where `set -e` does not reach it: chain a function's steps with &&.
check() {
    local check_name=$1 check_log check_status=0
    shift
    check_log=$(mktemp -p "$SCRATCH")
    "$@" >"$check_log" 2>&1 || check_status=$?
    if ((check_status == 0)); then
        echo "ok $check_name"
    else
        echo "not ok $check_name"
        echo "# exit status $check_status: $*"
        awk '{ print "# " $0 }' "$check_log"
        failed_checks=$((failed_checks + 1))
    fi
    rm -f "$check_log"
}

# skip NAME REASON
skip() {
    echo "skip $1: $2"
}

# Ends the test, with a failure if any check failed.
finish() {
    exit $((failed_checks > 0))
}
