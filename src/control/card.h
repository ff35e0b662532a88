/* What identifies a job, and what every member knows about every other. */
#ifndef CONVOY_CONTROL_CARD_H
#define CONVOY_CONTROL_CARD_H

#include "base/table.h"
#include "wire/codec.h"

#include <convoy.h>
#include <sched.h>

enum { JOB_ID_SIZE = 16, JOB_KEY_SIZE = 32, ADDRESS_SIZE = 384 };

/* A joiner's id is the job's age in milliseconds, above this many random bits. So ids need no
 * agreement, never repeat, and order members by seniority. */
enum { JOINER_RANDOM_BITS = 24 };

struct job {
    uint8_t id[JOB_ID_SIZE];
    uint8_t key[JOB_KEY_SIZE];
    int64_t born;     /* on this host's clock */
    bool is_anchored; /* see anchor.c */
};

struct card {
    convoy_id id;
    uint64_t kernel, network, memory; /* see base/host.h */
    uint8_t paths, ports; /* a bit for each path that it offers; its working RDMA ports */
    bool keeps_file, is_anchor;
    cpu_set_t processors; /* on which it could run when it came in */
    char name[CONVOY_MAX_NAME], role[CONVOY_MAX_NAME];
    char address[ADDRESS_SIZE]; /* numeric "host:port" entries, between commas */
};

/* Equal for the members that collectives treat as one host: they can share memory, and windows. */
static inline uint64_t card_host(const struct card *card)
{
    return hash_mix(hash_mix(card->memory, card->kernel), card->network);
}

/* The most that card_put writes. */
enum { CARD_MAX_SIZE = 48 + sizeof(cpu_set_t) + (size_t)2 * CONVOY_MAX_NAME + ADDRESS_SIZE };

static inline void card_put(struct writer *writer, const struct card *card)
{
    put_u64(writer, card->id);
    put_u64(writer, card->kernel);
    put_u64(writer, card->network);
    put_u64(writer, card->memory);
    put_u8(writer, card->paths);
    put_u8(writer, card->ports);
    put_u8(writer, card->keeps_file);
    put_u8(writer, card->is_anchor);
    put_bytes(writer, &card->processors, sizeof card->processors);
    put_text(writer, card->name);
    put_text(writer, card->role);
    put_text(writer, card->address);
}

static inline void card_get(struct reader *reader, struct card *card)
{
    card->id = get_u64(reader);
    card->kernel = get_u64(reader);
    card->network = get_u64(reader);
    card->memory = get_u64(reader);
    card->paths = (uint8_t)get_u8(reader);
    card->ports = (uint8_t)get_u8(reader);
    card->keeps_file = get_u8(reader);
    card->is_anchor = get_u8(reader);
    get_bytes(reader, &card->processors, sizeof card->processors);
    get_text(reader, card->name, sizeof card->name);
    get_text(reader, card->role, sizeof card->role);
    get_text(reader, card->address, sizeof card->address);
}

#endif
