# shellcheck shell=bash
# Gives the guest its RDMA devices. Soft-RoCE works only in the first network namespace, so all are
# on one host, and a test gives each member its own through the setting `interfaces`.
#
#   rxe0          its link is down
#   rxe1          is up, on a cable that leads nowhere
#   rxe2, rxe3    are the two ends of one cable

# add_device NUMBER ADDRESS
add_device() {
    ip address add "$2/24" dev "roce$1" && rdma link add "rxe$1" type rxe netdev "roce$1"
}

make_devices() {
    # Packets between two local addresses must cross the cable, and be taken at its other end.
    sysctl -q net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1 &&
        ip link add roce0 type veth peer name loose0 &&
        ip link add roce1 up mtu 4200 type veth peer name loose1 mtu 4200 &&
        ip link add roce2 up mtu 4200 type veth peer name roce3 mtu 4200 &&
        ip link set loose1 up &&
        ip link set roce3 up &&
        add_device 0 10.78.0.1 &&
        add_device 1 10.78.1.1 &&
        add_device 2 10.78.2.1 &&
        add_device 3 10.78.2.2
}
