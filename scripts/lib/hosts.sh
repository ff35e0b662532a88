# shellcheck shell=bash
# Hosts on a bridge, within the namespaces of scripts/isolated. `on-host` runs a command on one.

# make_hosts [COUNT]: three by default; host1 at 10.77.0.1, and so on.
make_hosts() {
    mount -t tmpfs tmpfs /run &&
        mount -t sysfs sysfs /sys &&
        ip link add bridge0 up type bridge &&
        ip address add 10.77.0.254/24 dev bridge0 || return
    local number
    for number in $(seq "${1:-3}"); do
        ip netns add "host$number" &&
            ip link add "port$number" up master bridge0 type veth peer name eth0 netns "host$number" &&
            ip -n "host$number" address add "10.77.0.$number/24" dev eth0 &&
            ip -n "host$number" link set eth0 up &&
            ip -n "host$number" link set lo up || return
    done
}

# add_network COUNT: joins that many of them by eth1 too; host1 at 10.78.0.1, and so on.
add_network() {
    ip link add bridge1 up type bridge || return
    local number
    for number in $(seq "$1"); do
        ip link add "second$number" up master bridge1 type veth peer name eth1 netns "host$number" &&
            ip -n "host$number" address add "10.78.0.$number/24" dev eth1 &&
            ip -n "host$number" link set eth1 up || return
    done
}
