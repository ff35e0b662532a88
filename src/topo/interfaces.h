/* This host's IP addresses, and which of them the setting `interfaces` allows. */
#ifndef CONVOY_TOPO_INTERFACES_H
#define CONVOY_TOPO_INTERFACES_H

#include "topo/choice.h"

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_INTERFACES = 256 };

/* An IPv4 address has a size of 4, and an IPv6 one of 16. */
struct ip {
    uint8_t bytes[16];
    size_t size;
};

/* How likely an address is to lead here from another host: most likely first. */
enum rank {
    RANK_CARD,       /* of hardware, or of a bond, VLAN or bridge over it */
    RANK_VIRTUAL,    /* such as a container's own interface, or a tunnel */
    RANK_BRIDGE,     /* over no hardware */
    RANK_ROUTED,     /* on the loopback interface, but no loopback address */
    RANK_FURTHER,    /* not its interface's first */
    RANK_LINK_LOCAL, /* 169.254.0.0/16 */
    RANK_GATEWAY,    /* of a bridge for this host's containers */
    RANK_IDLE,       /* its interface has no carrier */
    RANK_SCOPED,     /* fe80::/10, which means nothing without an interface */
    RANK_LOOPBACK,
    RANKS
};

struct interfaces {
    int count;
    bool restricted; /* the setting chooses or excludes an interface or a subnet */
    bool chosen;     /* and some are chosen, so the others are not allowed */
    struct interface {
        char name[IF_NAMESIZE];
        struct ip address;
        int prefix; /* bits of the subnet */
        enum rank rank;
        bool first; /* of its family on the interface, and so the one that UCX listens on */
        bool allowed;
    } items[MAX_INTERFACES];
};

/* Lists the addresses of interfaces that are up; if there are too many, the best that are allowed.
 */
void interfaces_scan(struct interfaces *interfaces, const char *setting);

/* The interface that has this very address, or with `by_subnet` one on its subnet. */
const struct interface *interfaces_find(const struct interfaces *interfaces, const struct ip *ip,
                                        bool by_subnet);

/* The first address of this size that the interface of this name has, or NULL. */
const struct interface *interfaces_first(const struct interfaces *interfaces, const char *name,
                                         size_t size);

/* Whether the interface of this name has an address that is allowed. */
bool interfaces_allow(const struct interfaces *interfaces, const char *name);

/* Its size is 0 if `address` is of another family. */
struct ip ip_of(const struct sockaddr *address);

bool ip_is_loopback(const struct ip *ip);
bool ip_is_link_local(const struct ip *ip);

/* For one use within an expression. */
struct ip_text {
    char text[INET6_ADDRSTRLEN];
};
struct ip_text ip_format(const struct ip *ip);

/* Parses "10.0.0.0/8". */
bool ip_parse_subnet(const char *text, struct ip *ip, int *prefix);

/* Whether it is a subnet, or stands for one of the host's interfaces, up or not. */
bool interfaces_know(const struct choice *choice);

/* Whether the setting rules out the interface of this name, which need not have an address. */
bool interfaces_exclude(const struct interfaces *interfaces, const char *setting, const char *name);

#endif
