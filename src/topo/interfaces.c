/* This host's IP addresses, and which of them the setting `interfaces` allows. */
#include "topo/interfaces.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

bool list_next_entry(const char **list, char entry[ENTRY_SIZE])
{
    *list += strspn(*list, ", \t");
    size_t length = strcspn(*list, ", \t");
    text_copy(entry, MIN(length + 1, ENTRY_SIZE), *list);
    *list += length;
    return length > 0;
}

struct ip ip_of(const struct sockaddr *address)
{
    struct ip ip = {0};
    const void *any = address;
    if (address && address->sa_family == AF_INET)
        memcpy(ip.bytes, &((const struct sockaddr_in *)any)->sin_addr, ip.size = 4);
    else if (address && address->sa_family == AF_INET6)
        memcpy(ip.bytes, &((const struct sockaddr_in6 *)any)->sin6_addr, ip.size = 16);
    /* That is how a socket of both families shows an IPv4 address. */
    static const uint8_t mapped[12] = {[10] = 0xff, 0xff};
    if (memcmp(ip.bytes, mapped, sizeof mapped) == 0)
        ip = (struct ip){{ip.bytes[12], ip.bytes[13], ip.bytes[14], ip.bytes[15]}, 4};
    return ip;
}

bool ip_parse_subnet(const char *text, struct ip *ip, int *prefix)
{
    char address[ENTRY_SIZE], *end;
    const char *slash = strchr(text, '/');
    if (!slash)
        return false;
    text_copy(address, MIN((size_t)(slash - text) + 1, sizeof address), text);
    ip->size = inet_pton(AF_INET, address, ip->bytes) == 1    ? 4
               : inet_pton(AF_INET6, address, ip->bytes) == 1 ? 16
                                                              : 0;
    long bits = strtol(slash + 1, &end, 10);
    *prefix = (int)bits;
    return ip->size > 0 && end > slash + 1 && !*end && bits >= 0 && bits <= 8 * (long)ip->size;
}

static bool share_prefix(const struct ip *a, const struct ip *b, int bits)
{
    if (a->size != b->size || memcmp(a->bytes, b->bytes, (size_t)bits / 8) != 0)
        return false;
    return bits % 8 == 0 || (a->bytes[bits / 8] ^ b->bytes[bits / 8]) >> (8 - bits % 8) == 0;
}

static void apply_setting(struct interfaces *interfaces, const char *setting)
{
    for (char entry[ENTRY_SIZE]; list_next_entry(&setting, entry);) {
        struct ip subnet;
        int prefix;
        bool is_subnet = ip_parse_subnet(entry, &subnet, &prefix);
        interfaces->restricted |= is_subnet || (!strchr(entry, ':') && if_nametoindex(entry) != 0);
        for (int i = 0; i < interfaces->count; i++) {
            struct interface *item = &interfaces->items[i];
            item->allowed |= is_subnet ? share_prefix(&item->address, &subnet, prefix)
                                       : strcmp(item->name, entry) == 0;
        }
    }
    for (int i = 0; i < interfaces->count; i++)
        interfaces->items[i].allowed |= !interfaces->restricted;
}

void interfaces_scan(struct interfaces *interfaces, const char *setting)
{
    struct ifaddrs *all = NULL;
    interfaces->count = 0;
    interfaces->restricted = false;
    if (getifaddrs(&all) != 0) {
        process_note_failure(errno);
        all = NULL;
    }
    for (struct ifaddrs *one = all; one && interfaces->count < MAX_INTERFACES;
         one = one->ifa_next) {
        struct interface item = {.address = ip_of(one->ifa_addr),
                                 .loopback = one->ifa_flags & IFF_LOOPBACK};
        struct ip mask = ip_of(one->ifa_netmask);
        bool link_local = item.address.size == 16 && item.address.bytes[0] == 0xfe;
        if (item.address.size == 0 || link_local || !(one->ifa_flags & IFF_UP))
            continue;
        for (size_t i = 0; i < mask.size; i++)
            item.prefix += __builtin_popcount(mask.bytes[i]);
        text_copy(item.name, sizeof item.name, one->ifa_name);
        interfaces->items[interfaces->count++] = item;
    }
    if (all)
        freeifaddrs(all);
    apply_setting(interfaces, setting);
}

const struct interface *interfaces_find(const struct interfaces *interfaces, const struct ip *ip,
                                        bool by_subnet)
{
    for (int i = 0; i < interfaces->count; i++) {
        const struct interface *item = &interfaces->items[i];
        if (share_prefix(&item->address, ip, by_subnet ? item->prefix : 8 * (int)ip->size))
            return item;
    }
    return NULL;
}

bool interfaces_allow(const struct interfaces *interfaces, const char *name)
{
    for (int i = 0; i < interfaces->count; i++)
        if (interfaces->items[i].allowed && strcmp(interfaces->items[i].name, name) == 0)
            return true;
    return false;
}
