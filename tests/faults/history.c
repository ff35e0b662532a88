/* Networks that reject, lose and pause, and the one history that must come of it. */
#include "faults.h"

const rig_case history_cases[] = {{0}};
