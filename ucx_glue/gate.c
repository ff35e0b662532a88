/* A socket filter on UCX's TCP listener.
 *
 * While no link opens, the kernel drops every packet for it. While one does, the kernel answers the
 * peer's addresses, but completes a connection only on a packet that ends in the key. Only members
 * are told the key, so an address that strangers share, such as loopback, gets them nowhere. */
#include "gate.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/filter.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* A filter's jumps are short. With more sources than this, any is answered. */
enum { MAX_SOURCES = 200, MAX_INSTRUCTIONS = MAX_SOURCES + 32 };

/* In the TCP header, at which a filter's packet begins, and in the IP header before it. */
enum { HEADER_WORDS_AT = 12, FLAGS_AT = 13 };
enum { V4_SOURCE_AT = 12, V6_SOURCE_LAST_WORD_AT = 20 };

#define DROP 0
#define KEEP UINT32_MAX

struct program {
    struct sock_filter code[MAX_INSTRUCTIONS];
    unsigned short length;
};

static void add(struct program *program, const struct sock_filter *code, size_t count)
{
    memcpy(program->code + program->length, code, count * sizeof *code);
    program->length += (unsigned short)count;
}

static void add_return(struct program *program, uint32_t verdict)
{
    add(program, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, verdict), 1);
}

/* As a filter loads them. */
static uint32_t word_at(const void *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return ntohl(word);
}

static uint32_t last_word(const struct ip *ip)
{
    return word_at(ip->bytes + ip->size - sizeof(uint32_t));
}

/* Ends the program for all but a bare SYN. One with data could open a connection at once. */
static void add_key_check(struct program *program, uint64_t key)
{
    const struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, FLAGS_AT),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_SYN, 9, 0),

        BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
        BPF_STMT(BPF_ALU | BPF_SUB | BPF_K, sizeof key),
        BPF_STMT(BPF_MISC | BPF_TAX, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, word_at(&key), 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, 4),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, word_at((const char *)&key + 4), 0, 1),
        BPF_STMT(BPF_RET | BPF_K, KEEP),
        BPF_STMT(BPF_RET | BPF_K, DROP),

        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, HEADER_WORDS_AT),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 4),
        BPF_STMT(BPF_ALU | BPF_LSH | BPF_K, 2),
        BPF_STMT(BPF_LDX | BPF_W | BPF_LEN, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_X, 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, DROP),
    };
    add(program, code, COUNT_OF(code));
}

/* Returns how many there are, or 0 for any. A peer on this host dials from the listener's own. */
static size_t list_sources(const struct gate *gate, uint32_t sources[MAX_SOURCES])
{
    size_t count = 0;
    sources[count++] = last_word(&gate->address);
    list_each (struct pass, pass, &gate->passes, node) {
        if (pass->from_anywhere || count + pass->source_count > MAX_SOURCES)
            return 0;
        memcpy(sources + count, pass->sources, pass->source_count * sizeof *sources);
        count += pass->source_count;
    }
    return count;
}

static void add_source_check(struct program *program, const struct gate *gate)
{
    uint32_t sources[MAX_SOURCES];
    size_t count = list_sources(gate, sources);
    int at = gate->address.size == sizeof(struct in_addr) ? V4_SOURCE_AT : V6_SOURCE_LAST_WORD_AT;
    add(program, &(struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_NET_OFF + at), 1);
    for (size_t i = 0; i < count; i++)
        add(program,
            &(struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, sources[i], count - i, 0), 1);
    if (count > 0)
        add_return(program, DROP);
    add_return(program, KEEP);
}

static bool attach_filter(struct gate *gate)
{
    struct program program = {.length = 0};
    if (list_empty(&gate->passes)) {
        add_return(&program, DROP);
    } else {
        add_key_check(&program, gate->key);
        add_source_check(&program, gate);
    }
    struct sock_fprog filter = {program.length, program.code};
    gate->is_stale =
        setsockopt(gate->listener, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) != 0;
    return !gate->is_stale;
}

static bool fail_gate(void)
{
    error_record(CONVOY_ANY_PEER, "cannot keep strangers from UCX's port: %s", text_errno(errno));
    return false;
}

static bool listens_at(int fd, const struct ip *address, int port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in6 v6; /* the port is at the same place in both families */
    } local = {0};
    int listens = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) != 0 ||
        !listens || getsockname(fd, &local.any, &(socklen_t){sizeof local}) != 0)
        return false;
    struct ip ip = ip_of(&local.any);
    return ip.size == address->size && memcmp(ip.bytes, address->bytes, ip.size) == 0 &&
           ntohs(local.v6.sin6_port) == port;
}

static int find_listener(const struct ip *address, int port)
{
    enum { MOST_SEARCHED = 1 << 20 };
    struct rlimit limit = {MOST_SEARCHED, MOST_SEARCHED};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = 0; (rlim_t)fd < MIN(limit.rlim_cur, MOST_SEARCHED); fd++)
        if (listens_at(fd, address, port))
            return fd;
    errno = EADDRNOTAVAIL;
    return -1;
}

bool gate_install(struct gate *gate, const struct ip *address, int port)
{
    struct stat status;
    *gate = (struct gate){.listener = find_listener(address, port), .address = *address};
    list_init(&gate->passes);
    if (gate->listener < 0 || !attach_filter(gate) || fstat(gate->listener, &status) != 0 ||
        getentropy(&gate->key, sizeof gate->key) != 0)
        return fail_gate();
    gate->inode = status.st_ino;
    return true;
}

/* Whoever connected between UCX's `listen` and the filter still waits, and so may a peer whose link
 * has closed. */
static bool turn_away_waiting(const struct gate *gate)
{
    while (gate_waiting(gate) > 0) {
        int fd = accept4(gate->listener, NULL, NULL, SOCK_CLOEXEC);
        if (fd < 0)
            return false;
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        close(fd);
    }
    return true;
}

static void read_sources(const struct gate *gate, struct pass *pass, const char *addresses)
{
    int family = gate->address.size == sizeof(struct in_addr) ? AF_INET : AF_INET6, port;
    char entry[ENTRY_SIZE], host[HOST_SIZE];
    struct ip ip = {.size = gate->address.size};
    while (pass->source_count < MAX_PASS_SOURCES && list_next_entry(&addresses, entry))
        if (settings_split_address(entry, strlen(entry), host, &port) &&
            inet_pton(family, host, ip.bytes) == 1)
            pass->sources[pass->source_count++] = last_word(&ip);
}

bool gate_admit(struct gate *gate, struct pass *pass, const char *addresses)
{
    if (list_empty(&gate->passes) && !turn_away_waiting(gate))
        return fail_gate();
    read_sources(gate, pass, addresses);
    list_append(&gate->passes, &pass->node);
    return attach_filter(gate) || fail_gate();
}

void gate_widen(struct gate *gate, struct pass *pass)
{
    gate->is_stale |= !pass->from_anywhere;
    pass->from_anywhere = true;
}

void gate_withdraw(struct gate *gate, struct pass *pass)
{
    gate->is_stale |= !list_empty(&pass->node);
    list_remove(&pass->node);
}

void gate_tend(struct gate *gate)
{
    gate->is_stale &= gate->listener >= 0;
    if (gate->is_stale)
        attach_filter(gate);
}

unsigned gate_waiting(const struct gate *gate)
{
    struct tcp_info info = {0};
    if (poll(&(struct pollfd){.fd = gate->listener, .events = POLLIN}, 1, 0) == 0)
        return 0;
    if (getsockopt(gate->listener, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
        return 1;
    return info.tcpi_unacked; /* which for a listener is the length of its queue */
}

bool gate_is_gone(const struct gate *gate)
{
    struct stat status;
    return fstat(gate->listener, &status) != 0 || status.st_ino != gate->inode;
}
