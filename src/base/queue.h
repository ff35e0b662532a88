/* An intrusive list in which the oldest item with a given key is found in constant time.
 *
 * Items are hashed only when a search goes beyond the first few. So a queue that is short, or is
 * emptied in order, costs no more than a list. */
#ifndef CONVOY_BASE_QUEUE_H
#define CONVOY_BASE_QUEUE_H

#include "base/list.h"

#include <stdint.h>

struct queue_key {
    uint64_t major, minor;
};

struct queue_item {
    struct list node;
    struct queue_key key;
    struct queue *hashed_in;  /* NULL until then; the rest means nothing meanwhile */
    struct list alike;        /* a ring, in order, of the hashed items with this key */
    struct queue_item *chain; /* in the oldest of those: the next key of its bucket */
};

struct queue {
    struct list items; /* the hashed ones come first */
    struct queue_item **buckets;
    size_t capacity, key_count;
};

static inline void queue_init(struct queue *queue)
{
    *queue = (struct queue){0};
    list_init(&queue->items);
}

static inline void queue_item_init(struct queue_item *item)
{
    list_init(&item->node);
    item->hashed_in = NULL;
}

static inline bool queue_empty(const struct queue *queue)
{
    return list_empty(&queue->items);
}

static inline void queue_append(struct queue *queue, struct queue_item *item, struct queue_key key)
{
    item->key = key;
    list_append(&queue->items, &item->node);
}

/* Inserts before `next`, an item's node or the list's head. Takes time for each item behind. */
void queue_insert(struct queue *queue, struct list *next, struct queue_item *item,
                  struct queue_key key);

void queue_unhash(struct queue_item *item);

/* Also takes the item's node off a plain list, and does nothing if it is in none. */
static inline void queue_remove(struct queue_item *item)
{
    if (unlikely(item->hashed_in))
        queue_unhash(item);
    list_remove(&item->node);
}

/* NULL if there is none. If memory runs out, it only gets slower. */
struct queue_item *queue_find(struct queue *queue, struct queue_key key);

/* For a queue that ends with items in it, which may have been freed. */
void queue_destroy(struct queue *queue);

#endif
