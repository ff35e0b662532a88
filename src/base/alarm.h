/* How a member's layers ask for its attention. Every poll looks at this one flag, and at their
 * queues of events only if it is raised. */
#ifndef CONVOY_BASE_ALARM_H
#define CONVOY_BASE_ALARM_H

#include <stdatomic.h>
#include <stdbool.h>

struct alarm {
    _Atomic bool raised;
    bool starved;
};

/* Memory ran out where no call can report it. The member then drops out of the job. */
static inline void alarm_starve(struct alarm *alarm)
{
    alarm->starved = true;
    alarm->raised = true;
}

#endif
