/* A map from 64-bit keys to pointers. A table of zeros is empty. */
#ifndef CONVOY_BASE_TABLE_H
#define CONVOY_BASE_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct table {
    struct table_slot {
        uint64_t key;
        void *value; /* NULL in a free slot */
    } * slots;
    size_t capacity, count;
};

/* NULL if the key is absent. */
void *table_get(const struct table *table, uint64_t key);

/* `value` is not NULL. False if memory ran out, which replacing a value never needs. */
bool table_put(struct table *table, uint64_t key, void *value);

/* Does nothing if the key is absent. Moves other entries, and never shrinks the table. */
void table_remove(struct table *table, uint64_t key);

void table_free(struct table *table);

/* Folds `value` into `hash`. For names and fingerprints, not against adversaries. */
static inline uint64_t hash_mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    hash = (hash ^ (hash >> 32)) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 29);
}

uint64_t hash_text(uint64_t hash, const char *text);

#endif
