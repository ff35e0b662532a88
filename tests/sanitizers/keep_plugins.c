/* Part of every sanitized program that may use MPI. Open MPI unloads its plug-ins at the end, and
 * LeakSanitizer then cannot tell that their leaks are the ones that leaks.supp excuses. */
#include <dlfcn.h>

int dlclose(void *handle)
{
    (void)handle;
    return 0;
}
