/* Intrusive circular lists. A node that is in no list points at itself. */
#ifndef CONVOY_BASE_LIST_H
#define CONVOY_BASE_LIST_H

#include "base/macros.h"

#include <stdbool.h>

struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

/* Given a node instead of a head, this inserts before that node. */
static inline void list_append(struct list *list, struct list *node)
{
    node->previous = list->previous;
    node->next = list;
    list->previous->next = node;
    list->previous = node;
}

static inline void list_prepend(struct list *list, struct list *node)
{
    list_append(list->next, node);
}

/* Does nothing to a node that is in no list. */
static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Puts a node of any list just before another. */
static inline void list_move(struct list *before, struct list *node)
{
    list_remove(node);
    list_append(before, node);
}

/* Moves all nodes of `from` to the end of `to`. */
static inline void list_splice(struct list *to, struct list *from)
{
    if (list_empty(from))
        return;
    from->next->previous = to->previous;
    to->previous->next = from->next;
    from->previous->next = to;
    to->previous = from->previous;
    list_init(from);
}

static inline void *list_item(const struct list *list, struct list *node, size_t offset)
{
    return node == list ? NULL : (char *)node - offset;
}

/* NULL if the list is empty. */
#define list_first(list, type, field) ((type *)list_item(list, (list)->next, offsetof(type, field)))

/* NULL after the last item. */
#define list_next(list, item, type, field) \
    ((type *)list_item(list, (item)->field.next, offsetof(type, field)))

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` form a declaration. */
#define list_each(type, item, list, field)                 \
    for (type *item = list_first(list, type, field); item; \
         item = list_next(list, item, type, field))

/* The body may remove or free `item`, but no other node. */
#define list_each_safe(type, item, list, field)                    \
    for (type *item = list_first(list, type, field), *item##_next; \
         item && (item##_next = list_next(list, item, type, field), true); item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
