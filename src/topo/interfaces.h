/* This host's IP addresses, and which of them the setting `interfaces` allows. */
#ifndef CONVOY_TOPO_INTERFACES_H
#define CONVOY_TOPO_INTERFACES_H

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_INTERFACES = 64, ENTRY_SIZE = 64 };

/* An IPv4 address has a size of 4, and an IPv6 one of 16. */
struct ip {
    uint8_t bytes[16];
    size_t size;
};

struct interfaces {
    int count;
    bool restricted; /* the setting names an interface or a subnet */
    struct interface {
        char name[IF_NAMESIZE];
        struct ip address;
        int prefix; /* bits of the subnet */
        bool loopback, allowed;
    } items[MAX_INTERFACES];
};

/* Lists the addresses of interfaces that are up. */
void interfaces_scan(struct interfaces *interfaces, const char *setting);

/* The interface that has this very address, or with `by_subnet` one on its subnet. */
const struct interface *interfaces_find(const struct interfaces *interfaces, const struct ip *ip,
                                        bool by_subnet);

/* Whether the interface of this name has an address that is allowed. */
bool interfaces_allow(const struct interfaces *interfaces, const char *name);

/* Its size is 0 if `address` is of another family. */
struct ip ip_of(const struct sockaddr *address);

/* Parses "10.0.0.0/8". */
bool ip_parse_subnet(const char *text, struct ip *ip, int *prefix);

/* Takes the next entry off a comma-separated list. False at its end. */
bool list_next_entry(const char **list, char entry[ENTRY_SIZE]);

#endif
