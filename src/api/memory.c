/* Memory that peers read in place. */
#include "api/entry.h"

convoy_status convoy_alloc(convoy_member *member, size_t size, void **memory)
{
    if (!memory)
        return fail_null("memory");
    *memory = NULL;
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    return exit_member(member, memory_allocate(member, size, memory));
}

convoy_status convoy_free(convoy_member *member, void *memory)
{
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    return exit_member(member, memory ? memory_free(member, memory) : CONVOY_OK);
}
