/* Open addressing with linear probing, at most half full. */
#include "base/table.h"

#include <stdlib.h>

static struct table_slot *find_slot(const struct table *table, uint64_t key)
{
    size_t mask = table->capacity - 1;
    size_t index = (key * UINT64_C(0x9e3779b97f4a7c15) >> 32) & mask;
    while (table->slots[index].value && table->slots[index].key != key)
        index = (index + 1) & mask;
    return &table->slots[index];
}

void *table_get(const struct table *table, uint64_t key)
{
    return table->count ? find_slot(table, key)->value : NULL;
}

static bool grow(struct table *table)
{
    struct table larger = {.capacity = table->capacity ? 2 * table->capacity : 16,
                           .count = table->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].value)
            *find_slot(&larger, table->slots[i].key) = table->slots[i];
    free(table->slots);
    *table = larger;
    return true;
}

bool table_put(struct table *table, uint64_t key, void *value)
{
    if (2 * table->count >= table->capacity && !table_get(table, key) && !grow(table))
        return false;
    struct table_slot *slot = find_slot(table, key);
    table->count += !slot->value;
    *slot = (struct table_slot){key, value};
    return true;
}

/* The rest of the cluster is placed anew, so that no search ends early at the gap. */
void table_remove(struct table *table, uint64_t key)
{
    if (!table_get(table, key))
        return;
    struct table_slot *gap = find_slot(table, key);
    gap->value = NULL;
    table->count--;
    size_t mask = table->capacity - 1;
    for (size_t i = (size_t)(gap - table->slots + 1) & mask; table->slots[i].value;
         i = (i + 1) & mask) {
        struct table_slot entry = table->slots[i];
        table->slots[i].value = NULL;
        *find_slot(table, entry.key) = entry;
    }
}

void table_free(struct table *table)
{
    free(table->slots);
    *table = (struct table){0};
}

uint64_t hash_text(uint64_t hash, const char *text)
{
    do
        hash = hash_mix(hash, (unsigned char)*text);
    while (*text++);
    return hash;
}
