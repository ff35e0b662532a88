# shellcheck shell=bash
# shellcheck disable=SC2034 # the tests use the variables
# What the tests of the convoy command share.

# shellcheck source=tests/programs/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../programs/common.sh"

convoy=$BUILD/bin/convoy
out=$SCRATCH/out
job=file:$SCRATCH/job
export CONVOY_ADDRESS_FILE=$SCRATCH/job CONVOY_PEER_TIMEOUT=2min CONVOY_TIMEOUT=2min

# exits STATUS COMMAND...: keeps what COMMAND prints on stdout in $out.
exits() {
    local status=0
    "${@:2}" >"$out" || status=$?
    echo "exit status $status:" && cat "$out"
    ((status == $1))
}

# prints PATTERN...: $out has each, with wrapped lines joined.
prints() {
    local pattern
    for pattern; do
        sed -z 's/\n \{21\}/ /g' "$out" | grep -qE -- "$pattern" || {
            echo "missing: $pattern"
            return 1
        }
    done
}

# json FILTER...: each is true of the document in $out.
json() {
    local filter
    for filter; do
        jq -e "$filter" "$out" >/dev/null || {
            echo "not true: $filter"
            return 1
        }
    done
}

puppets=()

# puppet NAME create|join STEP...: starts one, under the command in the array `place`, and waits until
# it is in the job. So ranks follow the order of the calls.
place=()
puppet() {
    local log=$SCRATCH/puppet${#puppets[@]}
    rm -f "$log"
    CONVOY_NAME=$1 "${place[@]}" "$BUILD/bin/puppet" "$2" say inside "${@:3}" >"$log" &
    puppets+=($!)
    await has_lines "$log" '^inside$'
}

# all_say WORD
all_say() {
    local number
    for number in "${!puppets[@]}"; do
        await has_lines "$SCRATCH/puppet$number" "^$1\$" || return
    done
}

all_end_well() {
    local process status=0
    for process in "${puppets[@]}"; do
        wait "$process" || status=$?
    done
    puppets=()
    return "$status"
}
