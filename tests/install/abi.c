/* Pins what programs built against libconvoy.so.0 have compiled in: constants, and the layout of
 * structures on 64-bit Linux. If this file stops compiling, undo the change or raise ABI in
 * Makefile.in. A new field takes the place of `reserved` words, and a new enumerator a new value.
 */
#include <convoy.h>

#define PIN(expression, value) _Static_assert((expression) == (value), "ABI change: " #expression)
#define PIN_FIELD(type, field, offset, size) \
    PIN(offsetof(type, field), offset);      \
    PIN(sizeof(((type *)0)->field), size)

PIN(sizeof(convoy_id), 8);
PIN(sizeof(convoy_tag), 8);
PIN(CONVOY_ANY_PEER, 0xffffffffffffffff);
PIN(CONVOY_ANY_TAG, 0xffffffffffffffff);
PIN(CONVOY_ANY_RANK + 1, 0);
PIN(CONVOY_NO_COLOR + 1, 0);
PIN(CONVOY_MAX_DIMS, 12);
PIN(CONVOY_MAX_TENSORS, 65536);
PIN(CONVOY_MAX_META, 4194304);
PIN(CONVOY_MAX_NAME, 64);

PIN(sizeof(convoy_status), 4);
PIN(CONVOY_OK, 0);
PIN(CONVOY_ERR_ARGUMENT, 1);
PIN(CONVOY_ERR_MISMATCH, 2);
PIN(CONVOY_ERR_PEER_LOST, 3);
PIN(CONVOY_ERR_TIMEOUT, 4);
PIN(CONVOY_ERR_UNREACHABLE, 5);
PIN(CONVOY_ERR_DENIED, 6);
PIN(CONVOY_ERR_EXPELLED, 7);
PIN(CONVOY_ERR_STATE_LOST, 8);
PIN(CONVOY_ERR_RESOURCE, 9);
PIN(CONVOY_ERR_UNSUPPORTED, 10);
PIN(CONVOY_ERR_CANCELLED, 11);
PIN(CONVOY_ERR_DEVICE, 12);

PIN(sizeof(convoy_dtype), 4);
PIN(CONVOY_BOOL, 1);
PIN(CONVOY_INT8, 2);
PIN(CONVOY_INT16, 3);
PIN(CONVOY_INT32, 4);
PIN(CONVOY_INT64, 5);
PIN(CONVOY_UINT8, 6);
PIN(CONVOY_UINT16, 7);
PIN(CONVOY_UINT32, 8);
PIN(CONVOY_UINT64, 9);
PIN(CONVOY_FLOAT8_E4M3, 10);
PIN(CONVOY_FLOAT8_E5M2, 11);
PIN(CONVOY_FLOAT16, 12);
PIN(CONVOY_BFLOAT16, 13);
PIN(CONVOY_FLOAT32, 14);
PIN(CONVOY_FLOAT64, 15);
PIN(CONVOY_COMPLEX64, 16);
PIN(CONVOY_COMPLEX128, 17);

PIN(sizeof(convoy_op), 4);
PIN(CONVOY_SUM, 1);
PIN(CONVOY_AVG, 2);
PIN(CONVOY_PROD, 3);
PIN(CONVOY_MIN, 4);
PIN(CONVOY_MAX, 5);
PIN(CONVOY_AND, 6);
PIN(CONVOY_OR, 7);
PIN(CONVOY_XOR, 8);

PIN(sizeof(convoy_memory), 4);
PIN(CONVOY_MEMORY_AUTO, 0);
PIN(CONVOY_MEMORY_HOST, 1);
PIN(CONVOY_MEMORY_CUDA, 2);

PIN(sizeof(convoy_event_kind), 4);
PIN(CONVOY_EVENT_JOINED, 1);
PIN(CONVOY_EVENT_LEFT, 2);
PIN(CONVOY_EVENT_LOST, 3);

PIN(sizeof(convoy_tensor), 256);
PIN_FIELD(convoy_tensor, data, 0, 8);
PIN_FIELD(convoy_tensor, dtype, 8, 4);
PIN_FIELD(convoy_tensor, memory, 12, 4);
PIN_FIELD(convoy_tensor, stream, 16, 8);
PIN_FIELD(convoy_tensor, ndim, 24, 4);
PIN_FIELD(convoy_tensor, shape, 32, 96);
PIN_FIELD(convoy_tensor, strides, 128, 96);

PIN(sizeof(convoy_launcher), 64);
PIN_FIELD(convoy_launcher, rank, 0, 4);
PIN_FIELD(convoy_launcher, size, 4, 4);
PIN_FIELD(convoy_launcher, allgather, 8, 8);
PIN_FIELD(convoy_launcher, release, 16, 8);
PIN_FIELD(convoy_launcher, context, 24, 8);
PIN_FIELD(convoy_launcher, internal, 32, 8);

PIN(sizeof(convoy_path_info), 1424);
PIN_FIELD(convoy_path_info, path, 0, 16);
PIN_FIELD(convoy_path_info, transport, 16, 64);
PIN_FIELD(convoy_path_info, device, 80, 128);
PIN_FIELD(convoy_path_info, gpu, 208, 128);
PIN_FIELD(convoy_path_info, passed_over, 336, 1024);

PIN(sizeof(convoy_placement), 152);
PIN_FIELD(convoy_placement, local_rank, 0, 4);
PIN_FIELD(convoy_placement, local_size, 4, 4);
PIN_FIELD(convoy_placement, oversubscribed, 8, 1);
PIN_FIELD(convoy_placement, gpu, 12, 4);
PIN_FIELD(convoy_placement, gpu_bus_id, 16, 24);
PIN_FIELD(convoy_placement, nic, 40, 48);

PIN(sizeof(convoy_event), 112);
PIN_FIELD(convoy_event, kind, 0, 4);
PIN_FIELD(convoy_event, peer, 8, 8);
PIN_FIELD(convoy_event, name, 16, 64);

PIN(sizeof(convoy_envelope), 56);
PIN_FIELD(convoy_envelope, peer, 0, 8);
PIN_FIELD(convoy_envelope, tag, 8, 8);
PIN_FIELD(convoy_envelope, rank, 16, 4);

PIN(CONVOY_NO_RANK + 2, 0);
PIN(sizeof(convoy_edge), 304);
PIN_FIELD(convoy_edge, rank, 0, 4);
PIN_FIELD(convoy_edge, tag, 8, 8);
PIN_FIELD(convoy_edge, tensor, 16, 256);

PIN(sizeof(convoy_verdict), 56);
PIN_FIELD(convoy_verdict, committed, 0, 1);
PIN_FIELD(convoy_verdict, retired, 1, 1);
PIN_FIELD(convoy_verdict, epoch, 8, 8);
PIN_FIELD(convoy_verdict, entered, 16, 4);
PIN_FIELD(convoy_verdict, removed, 20, 4);
