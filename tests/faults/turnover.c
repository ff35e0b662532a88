/* Memory while members and groups come and go. */
#include "faults.h"

const rig_case turnover_cases[] = {{0}};
