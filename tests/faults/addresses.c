/* Addresses as sites really have them. */
#include "faults.h"

const rig_case address_cases[] = {{0}};
