# shellcheck shell=bash
# Follows programs that run in the background by what they print.

# await COMMAND...
# Tries COMMAND until it succeeds, for a minute at most.
await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        if ((SECONDS > deadline)); then
            echo "gave up after a minute of waiting for: $*" >&2
            return 1
        fi
        sleep 0.05
    done
}

# has_lines FILE PATTERN [COUNT]
has_lines() {
    [[ -f $1 ]] && (($(grep -acE "$2" "$1") >= ${3:-1}))
}

# trainer_pid LOG WHO, where WHO is such as "rank 0 starts" or "rank 1 joins".
trainer_pid() {
    await has_lines "$1" "^$2 as process" && sed -nE "s/^$2 as process ([0-9]+),.*/\1/p" "$1"
}

# await_progress LOG COUNT
# Waits until the trainers have printed that many more progress lines.
await_progress() {
    local pattern='^step +[0-9]+  loss' seen
    seen=$(grep -acE "$pattern" "$1") || true
    await has_lines "$1" "$pattern" $((seen + $2))
}

# descendants PID
descendants() {
    local child
    for child in $(ps -o pid= --ppid "$1"); do
        echo "$child"
        descendants "$child"
    done
}

# Ends what this shell still has running in the background, ranks under mpirun included.
end_jobs() {
    local job processes=()
    for job in $(jobs -pr); do
        mapfile -t -O "${#processes[@]}" processes < <(echo "$job" && descendants "$job")
    done
    ((${#processes[@]} == 0)) || kill -KILL "${processes[@]}" 2>/dev/null || true
    wait 2>/dev/null
}
