// The descriptors that an aclnn function takes.
#pragma once
#include "acl/acl.h"

struct aclTensor;
struct aclIntArray;
struct aclOpExecutor;
using aclnnStatus = int32_t;
enum aclFormat { ACL_FORMAT_ND = 2 };
enum aclDataType {
    ACL_FLOAT, ACL_FLOAT16, ACL_INT8, ACL_INT32, ACL_UINT8, ACL_INT16 = 6, ACL_UINT16, ACL_UINT32, ACL_INT64,
    ACL_UINT64, ACL_DOUBLE, ACL_BOOL, ACL_COMPLEX64 = 16, ACL_COMPLEX128, ACL_BF16 = 27,
};

extern "C" {
aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType, const int64_t* strides, int64_t offset,
                           aclFormat, const int64_t* storage_shape, uint64_t storage_rank, void* address);
aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
aclnnStatus aclDestroyTensor(const aclTensor*);
aclnnStatus aclDestroyIntArray(const aclIntArray*);
}
