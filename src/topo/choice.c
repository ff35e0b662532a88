/* The entries of the setting `interfaces`, and the names that each stands for. */
#include "topo/choice.h"

#include "base/macros.h"
#include "base/text.h"

#include <fnmatch.h>
#include <string.h>

bool choice_next(const char **list, struct choice *choice)
{
    for (; **list && strchr(", \t^=", **list); ++*list) {
        choice->excludes |= **list == '^';
        choice->is_exact |= **list == '=';
    }
    size_t length = strcspn(*list, ", \t");
    text_copy(choice->text, MIN(length + 1, ENTRY_SIZE), *list);
    *list += length;
    return length > 0;
}

static bool is_digit(char character)
{
    return character >= '0' && character <= '9';
}

bool choice_matches(const struct choice *choice, const char *name, bool exists)
{
    if (choice_is_pattern(choice))
        return fnmatch(choice->text, name, 0) == 0;
    size_t length = strlen(choice->text);
    if (strncmp(choice->text, name, length) != 0)
        return false;
    return !name[length] ||
           !(choice->is_exact || exists || (is_digit(name[length - 1]) && is_digit(name[length])));
}
