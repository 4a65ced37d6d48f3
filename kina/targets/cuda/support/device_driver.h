// The part of the CUDA driver's interface that a library uses, so that a build needs no `cuda.h`.
#ifndef KINA_DEVICE_DRIVER_H
#define KINA_DEVICE_DRIVER_H

#include <stddef.h>

typedef unsigned long long device_address;

// Each function, under the name that the driver exports, and its parameters. All give a CUresult.
// A null stream is the legacy default stream, since none of these is a per-thread variant.
#define DRIVER_FUNCTIONS(F)                                                                        \
  F(cuInit, unsigned)                                                                              \
  F(cuGetErrorName, unsigned, const char **)                                                       \
  F(cuDeviceGet, int *, int)                                                                       \
  F(cuDeviceGetAttribute, int *, unsigned, int)                                                    \
  F(cuDevicePrimaryCtxRetain, struct CUctx_st **, int)                                             \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                             \
  F(cuCtxPushCurrent_v2, struct CUctx_st *)                                                        \
  F(cuCtxPopCurrent_v2, struct CUctx_st **)                                                        \
  F(cuModuleLoadData, struct CUmod_st **, const void *)                                            \
  F(cuModuleUnload, struct CUmod_st *)                                                             \
  F(cuModuleGetFunction, struct CUfunc_st **, struct CUmod_st *, const char *)                     \
  F(cuMemAlloc_v2, device_address *, size_t)                                                       \
  F(cuMemFree_v2, device_address)                                                                  \
  F(cuPointerGetAttribute, void *, unsigned, device_address)                                       \
  F(cuMemcpyHtoD_v2, device_address, const void *, size_t)                                         \
  F(cuMemcpyDtoH_v2, void *, device_address, size_t)                                               \
  F(cuMemcpyDtoD_v2, device_address, device_address, size_t)                                       \
  F(cuStreamSynchronize, struct CUstream_st *)                                                     \
  F(cuLaunchKernel, struct CUfunc_st *, unsigned, unsigned, unsigned, unsigned, unsigned,          \
    unsigned, unsigned, struct CUstream_st *, void **, void **)

// Each constant that is used, under NVIDIA's name.
#define DRIVER_CONSTANTS(C)                             \
  C(CUDA_ERROR_INVALID_VALUE, 1)                        \
  C(CUDA_ERROR_OUT_OF_MEMORY, 2)                        \
  C(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)            \
  C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)   \
  C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)   \
  C(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                \
  C(CU_MEMORYTYPE_DEVICE, 2)

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;

#endif
