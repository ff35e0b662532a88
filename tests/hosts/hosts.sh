# shellcheck shell=bash
# Three hosts on a bridge, host1 to host3 at 10.77.0.1 to 10.77.0.3, within the test's namespaces.

ON_HOST=$SOURCE/tests/hosts/on-host

# The options with which mpirun starts ranks there.
if (($(mpi_major_version) >= 5)); then
    ON_HOSTS=(--prtemca plm_ssh_agent "$ON_HOST" --prtemca plm_ssh_no_tree_spawn 1)
else
    ON_HOSTS=(--mca plm_rsh_agent "$ON_HOST" --mca plm_rsh_no_tree_spawn 1)
fi
ON_HOSTS+=(--bind-to none)

make_hosts() {
    mount -t tmpfs tmpfs /run &&
        mount -t sysfs sysfs /sys &&
        ip link add bridge0 up type bridge &&
        ip address add 10.77.0.254/24 dev bridge0 || return
    local number
    for number in 1 2 3; do
        ip netns add "host$number" &&
            ip link add "port$number" up master bridge0 type veth peer name eth0 netns "host$number" &&
            ip -n "host$number" address add "10.77.0.$number/24" dev eth0 &&
            ip -n "host$number" link set eth0 up &&
            ip -n "host$number" link set lo up || return
    done
}
