/* Pins the macros that programs built against libconvoy.so.0 have compiled in, which leave no trace
 * for tests/release/abi. If this file stops compiling, undo the change. */
#include <convoy.h>

#define PIN(expression, value) _Static_assert((expression) == (value), "ABI change: " #expression)

PIN(CONVOY_ANY_PEER, 0xffffffffffffffff);
PIN(CONVOY_ANY_TAG, 0xffffffffffffffff);
PIN(CONVOY_NO_PEER, 0xfffffffffffffffe);
PIN(CONVOY_ANY_RANK + 1001, 0);
PIN(CONVOY_NO_RANK + 1002, 0);
PIN(CONVOY_LAYER_TAG(5), 0xc0a70e1a00000005);
PIN(CONVOY_NO_COLOR + 1, 0);
PIN(CONVOY_MAX_DIMS, 12);
PIN(CONVOY_MAX_TENSORS, 65536);
PIN(CONVOY_MAX_META, 4194304);
PIN(CONVOY_MAX_NAME, 64);
