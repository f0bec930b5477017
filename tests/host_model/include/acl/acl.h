// The part of the AscendCL runtime that exported projects call. Device memory is host memory.
#pragma once
#include <stddef.h>
#include <stdint.h>

using aclError = int;
using aclrtStream = void*;
constexpr aclError ACL_SUCCESS = 0, ACL_ERROR_INVALID_PARAM = 100000;
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST };

inline aclError aclInit(const char*) { return ACL_SUCCESS; }
inline aclError aclFinalize() { return ACL_SUCCESS; }
inline aclError aclrtSetDevice(int32_t) { return ACL_SUCCESS; }
inline aclError aclrtResetDevice(int32_t) { return ACL_SUCCESS; }
inline aclError aclrtCreateStream(aclrtStream*) { return ACL_SUCCESS; }
inline aclError aclrtDestroyStream(aclrtStream) { return ACL_SUCCESS; }
inline aclError aclrtSynchronizeStream(aclrtStream) { return ACL_SUCCESS; }
aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy);
aclError aclrtFree(void* address);
aclError aclrtMemcpy(void* dst, size_t dst_size, const void* src, size_t size, aclrtMemcpyKind);
aclError aclrtMemsetAsync(void* dst, size_t dst_size, int32_t value, size_t size, aclrtStream);
