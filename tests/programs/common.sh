# shellcheck shell=bash
# What the tests of the example programs and the benchmark share.

# shellcheck source=tests/support/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/lib.sh"
# shellcheck source=scripts/lib/watch.sh
source "$SOURCE/scripts/lib/watch.sh"
trap 'end_jobs; rm -rf "$SCRATCH"' EXIT

# refuses STATUS PATTERN COMMAND...
# Succeeds if COMMAND exits with STATUS and prints PATTERN.
refuses() {
    local output status=0
    output=$("${@:3}" 2>&1) || status=$?
    echo "exit status $status: $output"
    ((status == $1)) && grep -qE -- "$2" <<<"$output"
}

# holds EXPRESSION, in awk's arithmetic. An empty operand is a syntax error, and so a failure.
holds() {
    echo "$1"
    awk "BEGIN { exit !($1) }"
}

# showing FILE COMMAND...
# Runs COMMAND, then prints the end of FILE, which `check` shows after a failure.
showing() {
    local status=0
    "${@:2}" || status=$?
    tail -n 60 "$1"
    return "$status"
}
