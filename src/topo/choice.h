/* The entries of the setting `interfaces`, and the names that each stands for. */
#ifndef CONVOY_TOPO_CHOICE_H
#define CONVOY_TOPO_CHOICE_H

#include <stdbool.h>

enum { ENTRY_SIZE = 64 };

/* A leading ^ or = holds for the rest of the list too, as it does in NCCL's and UCX's. */
struct choice {
    char text[ENTRY_SIZE];
    bool excludes, is_exact;
};

/* Takes the next entry off a comma-separated list. *choice starts as zeros. False at the end. */
bool choice_next(const char **list, struct choice *choice);

static inline bool choice_is_pattern(const struct choice *choice)
{
    return !choice->is_exact && __builtin_strpbrk(choice->text, "*?[");
}

/* By its pattern or its very name. It is also a prefix, unless a device `exists` with that name,
 * but never of a longer number: eth1 is not eth10. */
bool choice_matches(const struct choice *choice, const char *name, bool exists);

#endif
