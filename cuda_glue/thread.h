/* What a kernel's source needs in order to be both CUDA and plain C. As C, a kernel is a function
 * that is called once for each thread, which is how the tests run it without a GPU. */
#ifndef CONVOY_CUDA_THREAD_H
#define CONVOY_CUDA_THREAD_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(name, type, body)                                           \
    extern "C" __global__ void name(const __grid_constant__ type by_value) \
    {                                                                      \
        const type *arguments = &by_value;                                 \
        uint64_t thread = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; \
        uint64_t threads = (uint64_t)gridDim.x * blockDim.x;               \
        body;                                                              \
    }
#define AT(type, address) (*(type *)(address))
#else
#define DEVICE static inline __attribute__((always_inline))
#define UNROLL
#define KERNEL(name, type, body)                                         \
    static void name(const void *raw, uint64_t thread, uint64_t threads) \
    {                                                                    \
        const type *arguments = raw;                                     \
        body;                                                            \
    }                                                                    \
    REGISTER_KERNEL(name, type)
/* Whoever includes a kernel as C defines REGISTER_KERNEL and reach. */
#define AT(type, address) (*(type *)reach(address, sizeof(type)))
#endif

/* The most that a thread loads at once. */
struct __attribute__((aligned(16), may_alias)) quad {
    uint32_t words[4];
};

#endif
