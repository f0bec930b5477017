// What CANN does between an aclnn function and an operator's own code.
#pragma once
#include "aclnn/acl_meta.h"
#include "register/op_def_registry.h"

struct aclTensor : gert::Tensor {};
struct aclIntArray : gert::Attribute {};
struct aclOpExecutor : gert::TilingContext {};

namespace model {

inline gert::Attribute AttributeOf(const aclIntArray* list) { return *list; }
inline gert::Attribute AttributeOf(double number) { return {'f', {}, float(number)}; }
inline gert::Attribute AttributeOf(int64_t integer) { return {'i', {integer}}; }

// The two phases.
aclnnStatus Prepare(gert::Node node, uint64_t* workspace_bytes, aclOpExecutor** executor);
aclnnStatus Execute(void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, aclrtStream stream);

// The kernel, on the tensors, the workspace and the tiling. It is defined beside the aclnn functions.
void CallKernel(uint8_t* const* arguments);
const char* QualifiersOf(uint64_t key);

}  // namespace model
