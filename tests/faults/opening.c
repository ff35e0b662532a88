/* Peers that die, freeze or run short while a link opens. */
#include "faults.h"

const rig_case opening_cases[] = {{0}};
