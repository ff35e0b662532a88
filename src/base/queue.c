/* Chained buckets of each key's oldest item, so that a key with many items slows no other. */
#include "base/queue.h"

#include "base/table.h"

#include <stdlib.h>

enum { SCAN_MAX = 8, FIRST_CAPACITY = 64 };

static bool has_key(const struct queue_item *item, struct queue_key key)
{
    return item->key.major == key.major && item->key.minor == key.minor;
}

static struct queue_item *item_of(struct list *node)
{
    return container_of(node, struct queue_item, node);
}

/* The pointer to the key's oldest item, or else the NULL that ends its bucket. */
static struct queue_item **slot_of(const struct queue *queue, struct queue_key key)
{
    struct queue_item **slot =
        &queue->buckets[hash_mix(hash_mix(0, key.major), key.minor) & (queue->capacity - 1)];
    while (*slot && !has_key(*slot, key))
        slot = &(*slot)->chain;
    return slot;
}

static bool grow(struct queue *queue)
{
    struct queue larger = {.capacity = MAX(2 * queue->capacity, FIRST_CAPACITY)};
    larger.buckets = calloc(larger.capacity, sizeof(struct queue_item *));
    if (!larger.buckets)
        return false;
    for (size_t i = 0; i < queue->capacity; i++) {
        for (struct queue_item *item = queue->buckets[i], *next; item; item = next) {
            next = item->chain;
            item->chain = NULL;
            *slot_of(&larger, item->key) = item;
        }
    }
    free(queue->buckets);
    queue->buckets = larger.buckets;
    queue->capacity = larger.capacity;
    return true;
}

static void hash_item(struct queue *queue, struct queue_item *item)
{
    if (queue->key_count == queue->capacity)
        grow(queue);
    struct queue_item **slot = slot_of(queue, item->key);
    item->hashed_in = queue;
    item->chain = NULL;
    list_init(&item->alike);
    if (*slot) {
        list_append(&(*slot)->alike, &item->alike);
    } else {
        *slot = item;
        queue->key_count++;
    }
}

void queue_unhash(struct queue_item *item)
{
    struct queue *queue = item->hashed_in;
    struct queue_item **slot = slot_of(queue, item->key);
    if (list_empty(&item->alike)) {
        *slot = item->chain;
        queue->key_count--;
    } else if (*slot == item) {
        *slot = container_of(item->alike.next, struct queue_item, alike);
        (*slot)->chain = item->chain;
    }
    list_remove(&item->alike);
    item->hashed_in = NULL;
    if (queue->key_count == 0)
        queue_destroy(queue);
}

void queue_insert(struct queue *queue, struct list *next, struct queue_item *item,
                  struct queue_key key)
{
    for (struct list *node = next; node != &queue->items && item_of(node)->hashed_in;
         node = node->next)
        queue_unhash(item_of(node));
    item->key = key;
    list_append(next, &item->node);
}

static struct queue_item *find_by_hash(struct queue *queue, struct queue_key key)
{
    struct list *node = &queue->items;
    while (node->previous != &queue->items && !item_of(node->previous)->hashed_in)
        node = node->previous;
    for (; node != &queue->items; node = node->next)
        hash_item(queue, item_of(node));
    return *slot_of(queue, key);
}

struct queue_item *queue_find(struct queue *queue, struct queue_key key)
{
    size_t scanned = 0;
    list_each (struct queue_item, item, &queue->items, node) {
        if (has_key(item, key))
            return item;
        if (item->hashed_in || (++scanned == SCAN_MAX && grow(queue)))
            return find_by_hash(queue, key);
    }
    return NULL;
}

void queue_destroy(struct queue *queue)
{
    free(queue->buckets);
    queue->buckets = NULL;
    queue->capacity = queue->key_count = 0;
}
