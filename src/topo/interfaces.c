/* This host's IP addresses, and which of them the setting `interfaces` allows. */
#include "topo/interfaces.h"

#include "base/macros.h"
#include "base/process.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NET_SYSFS "/sys/class/net"
#define LOWER_PREFIX "lower_"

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

bool ip_is_loopback(const struct ip *ip)
{
    return ip->size == 4 ? ip->bytes[0] == 127
                         : memcmp(ip->bytes, &in6addr_loopback, sizeof ip->bytes) == 0;
}

bool ip_is_link_local(const struct ip *ip)
{
    return ip->size == 4 ? ip->bytes[0] == 169 && ip->bytes[1] == 254
                         : ip->bytes[0] == 0xfe && (ip->bytes[1] & 0xc0) == 0x80;
}

struct ip_text ip_format(const struct ip *ip)
{
    struct ip_text written = {""};
    inet_ntop(ip->size == 4 ? AF_INET : AF_INET6, ip->bytes, written.text, sizeof written.text);
    return written;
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

/* The kernel would take eth0:1 for eth0. */
static bool names_interface(const struct choice *choice, const char *name)
{
    return !strchr(choice->text, ':') &&
           choice_matches(choice, name, if_nametoindex(choice->text) != 0);
}

bool interfaces_know(const struct choice *choice)
{
    struct ip subnet;
    int prefix;
    bool found = ip_parse_subnet(choice->text, &subnet, &prefix);
    struct if_nameindex *all = if_nameindex();
    if (!all) {
        process_note_failure(errno);
        return found;
    }
    for (const struct if_nameindex *one = all; one->if_name && !found; one++)
        found = names_interface(choice, one->if_name);
    if_freenameindex(all);
    return found;
}

static bool is_named(const struct interface *item, const char *setting, bool by_exclusion)
{
    struct ip subnet;
    int prefix;
    for (struct choice choice = {0}; choice_next(&setting, &choice);)
        if (choice.excludes == by_exclusion && (ip_parse_subnet(choice.text, &subnet, &prefix)
                                                    ? share_prefix(&item->address, &subnet, prefix)
                                                    : names_interface(&choice, item->name)))
            return true;
    return false;
}

bool interfaces_exclude(const struct interfaces *interfaces, const char *setting, const char *name)
{
    struct interface bare = {0};
    bool has_address = false;
    text_copy(bare.name, sizeof bare.name, name);
    for (int i = 0; i < interfaces->count; i++)
        has_address |= strcmp(interfaces->items[i].name, name) == 0;
    return has_address || interfaces->chosen ? !interfaces_allow(interfaces, name)
                                             : name[0] && is_named(&bare, setting, true);
}

static bool has_entry(const char *name, const char *entry)
{
    char path[64];
    text_format(path, sizeof path, NET_SYSFS "/%s/%s", name, entry);
    return access(path, F_OK) == 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): the kernel stacks at most eight interfaces. */
static bool rests_on_hardware(const char *name)
{
    char path[64];
    text_format(path, sizeof path, NET_SYSFS "/%s", name);
    bool found = has_entry(name, "device");
    DIR *folder = found ? NULL : opendir(path);
    for (struct dirent *entry; folder && !found && (entry = readdir(folder));)
        found = strncmp(entry->d_name, LOWER_PREFIX, strlen(LOWER_PREFIX)) == 0 &&
                rests_on_hardware(entry->d_name + strlen(LOWER_PREFIX));
    if (folder)
        closedir(folder);
    return found;
}

static enum rank rank_interface(const struct interface *item)
{
    if (rests_on_hardware(item->name))
        return RANK_CARD;
    if (!has_entry(item->name, "bridge"))
        return RANK_VIRTUAL;
    /* Docker and its kin give their bridge the first address of its subnet. */
    unsigned last = item->address.bytes[item->address.size - 1];
    int host_bits = MIN(8 * (int)item->address.size - item->prefix, 8);
    return (last & ((1U << host_bits) - 1)) == 1 ? RANK_GATEWAY : RANK_BRIDGE;
}

static enum rank rank_address(const struct interface *item, unsigned flags)
{
    if (ip_is_loopback(&item->address))
        return RANK_LOOPBACK;
    if (ip_is_link_local(&item->address) && item->address.size == 16)
        return RANK_SCOPED;
    if (!(flags & IFF_RUNNING))
        return RANK_IDLE;
    if (ip_is_link_local(&item->address))
        return RANK_LINK_LOCAL;
    if (flags & IFF_LOOPBACK)
        return RANK_ROUTED;
    enum rank rank = rank_interface(item);
    return item->first ? rank : MAX(rank, RANK_FURTHER);
}

/* Every interface has an address in fe80::/10, but those of bridges and their ports, of which there
 * may be hundreds, lead only to containers. */
static bool leads_nowhere(const struct interface *item, unsigned flags)
{
    return item->rank == RANK_SCOPED &&
           (!(flags & IFF_RUNNING) || has_entry(item->name, "brport") ||
            rank_interface(item) >= RANK_BRIDGE);
}

/* Loopback has few addresses, and is always needed. */
static int worth_of(const struct interface *item)
{
    return item->rank == RANK_LOOPBACK ? 2 * RANKS : item->allowed * RANKS - (int)item->rank;
}

static void keep_if_better(struct interfaces *interfaces, const struct interface *item)
{
    struct interface *worst = interfaces->items;
    for (int i = 1; i < interfaces->count; i++)
        if (worth_of(&interfaces->items[i]) <= worth_of(worst))
            worst = &interfaces->items[i];
    if (worth_of(item) > worth_of(worst))
        *worst = *item;
}

static void add_address(struct interfaces *interfaces, const struct ifaddrs *one,
                        const char *setting)
{
    struct interface item = {.address = ip_of(one->ifa_addr)};
    struct ip mask = ip_of(one->ifa_netmask);
    if (item.address.size == 0 || !(one->ifa_flags & IFF_UP))
        return;
    for (size_t i = 0; i < mask.size; i++)
        item.prefix += __builtin_popcount(mask.bytes[i]);
    /* UCX sees neither an alias, such as eth0:1, nor a scoped address. */
    size_t length = strcspn(one->ifa_name, ":");
    text_copy(item.name, MIN(length + 1, sizeof item.name), one->ifa_name);
    item.first = !one->ifa_name[length] &&
                 !(item.address.size == 16 && ip_is_link_local(&item.address)) &&
                 !interfaces_first(interfaces, item.name, item.address.size);
    item.rank = rank_address(&item, one->ifa_flags);
    item.allowed =
        (!interfaces->chosen || is_named(&item, setting, false)) && !is_named(&item, setting, true);
    if (leads_nowhere(&item, one->ifa_flags))
        return;
    if (interfaces->count < MAX_INTERFACES)
        interfaces->items[interfaces->count++] = item;
    else
        keep_if_better(interfaces, &item);
}

void interfaces_scan(struct interfaces *interfaces, const char *setting)
{
    struct ifaddrs *all;
    interfaces->count = 0;
    interfaces->restricted = interfaces->chosen = false;
    const char *rest = setting;
    for (struct choice choice = {0}; choice_next(&rest, &choice);) {
        bool is_known = interfaces_know(&choice);
        interfaces->restricted |= is_known;
        interfaces->chosen |= is_known && !choice.excludes;
    }
    if (getifaddrs(&all) != 0) {
        process_note_failure(errno);
        return;
    }
    for (const struct ifaddrs *one = all; one; one = one->ifa_next)
        add_address(interfaces, one, setting);
    freeifaddrs(all);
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

const struct interface *interfaces_first(const struct interfaces *interfaces, const char *name,
                                         size_t size)
{
    for (int i = 0; i < interfaces->count; i++) {
        const struct interface *item = &interfaces->items[i];
        if (item->first && item->address.size == size && strcmp(item->name, name) == 0)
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
