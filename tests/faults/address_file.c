/* What the address file may replace, and writes that fail. */
#include "faults.h"

const rig_case address_file_cases[] = {{0}};
