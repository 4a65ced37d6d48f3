// The part of the CUDA driver's interface that Kina uses, so that a build needs no `cuda.h`.
// Built libraries include this file, and `driver.py` reads the same two lists from it.
#ifndef KINA_DEVICE_DRIVER_H
#define KINA_DEVICE_DRIVER_H

#include <stddef.h>

typedef unsigned long long device_address;

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;
struct CUgraph_st;
struct CUgraphExec_st;

// Each function, under the name that the driver exports, and its parameters. All give a CUresult.
// A null stream is the legacy default stream, since none of these is a per-thread variant.
#define DRIVER_FUNCTIONS(F)                                                                        \
  F(cuInit, unsigned)                                                                              \
  F(cuDriverGetVersion, int *)                                                                     \
  F(cuGetErrorName, unsigned, const char **)                                                       \
  F(cuDeviceGetCount, int *)                                                                       \
  F(cuDeviceGet, int *, int)                                                                       \
  F(cuDeviceGetAttribute, int *, unsigned, int)                                                    \
  F(cuDevicePrimaryCtxRetain, struct CUctx_st **, int)                                             \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                             \
  F(cuCtxPushCurrent_v2, struct CUctx_st *)                                                        \
  F(cuCtxPopCurrent_v2, struct CUctx_st **)                                                        \
  F(cuCtxSynchronize, void)                                                                        \
  F(cuModuleLoadData, struct CUmod_st **, const void *)                                            \
  F(cuModuleUnload, struct CUmod_st *)                                                             \
  F(cuModuleGetFunction, struct CUfunc_st **, struct CUmod_st *, const char *)                     \
  F(cuFuncSetAttribute, struct CUfunc_st *, unsigned, int)                                         \
  F(cuMemAlloc_v2, device_address *, size_t)                                                       \
  F(cuMemFree_v2, device_address)                                                                  \
  F(cuMemHostAlloc, void **, size_t, unsigned)                                                     \
  F(cuMemHostGetDevicePointer_v2, device_address *, void *, unsigned)                              \
  F(cuMemFreeHost, void *)                                                                         \
  F(cuPointerGetAttribute, void *, unsigned, device_address)                                       \
  F(cuMemcpyHtoD_v2, device_address, const void *, size_t)                                         \
  F(cuMemcpyDtoH_v2, void *, device_address, size_t)                                               \
  F(cuMemcpyDtoD_v2, device_address, device_address, size_t)                                       \
  F(cuMemcpyHtoDAsync_v2, device_address, const void *, size_t, struct CUstream_st *)              \
  F(cuMemcpyDtoDAsync_v2, device_address, device_address, size_t, struct CUstream_st *)            \
  F(cuStreamCreate, struct CUstream_st **, unsigned)                                               \
  F(cuStreamDestroy_v2, struct CUstream_st *)                                                      \
  F(cuStreamSynchronize, struct CUstream_st *)                                                     \
  F(cuStreamBeginCapture_v2, struct CUstream_st *, unsigned)                                       \
  F(cuStreamEndCapture, struct CUstream_st *, struct CUgraph_st **)                                \
  F(cuGraphInstantiateWithFlags, struct CUgraphExec_st **, struct CUgraph_st *,                    \
    unsigned long long)                                                                            \
  F(cuGraphDestroy, struct CUgraph_st *)                                                           \
  F(cuGraphExecDestroy, struct CUgraphExec_st *)                                                   \
  F(cuGraphLaunch, struct CUgraphExec_st *, struct CUstream_st *)                                  \
  F(cuLaunchKernel, struct CUfunc_st *, unsigned, unsigned, unsigned, unsigned, unsigned,          \
    unsigned, unsigned, struct CUstream_st *, void **, void **)

// Each constant that is used, under NVIDIA's name.
#define DRIVER_CONSTANTS(C)                             \
  C(CUDA_ERROR_INVALID_VALUE, 1)                        \
  C(CUDA_ERROR_OUT_OF_MEMORY, 2)                        \
  C(CUDA_ERROR_INVALID_CONTEXT, 201)                    \
  C(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)               \
  C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)   \
  C(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)   \
  C(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
  C(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                \
  C(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                  \
  C(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)             \
  C(CU_MEMORYTYPE_DEVICE, 2)                            \
  C(CU_MEMHOSTALLOC_DEVICEMAP, 2)                       \
  C(CU_STREAM_NON_BLOCKING, 1)                          \
  C(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)

#endif
