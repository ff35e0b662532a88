/* Strangers at UCX's port. */
#include "faults.h"

const rig_case stranger_cases[] = {{0}};
