/* Calls that one rank refuses, and messages that are discarded. */
#include "faults.h"

const rig_case refusal_cases[] = {{0}};
