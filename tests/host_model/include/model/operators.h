// What an operator's kernel uses. CANN compiles it once for each key; here the key is a variable.
#pragma once
#include <stdint.h>

namespace model {
extern uint64_t tiling_key;
extern bool key_was_found;
}  // namespace model

#define TILING_KEY_IS(key) (model::tiling_key == (key) && (model::key_was_found = true))
#define KERNEL_TASK_TYPE_DEFAULT(type)  // packages.py reads these from the text
#define KERNEL_TASK_TYPE(key, type)
#define REGISTER_TILING_DEFAULT(Type) using RegisteredTiling = Type
#define GET_TILING_DATA(name, address) const RegisteredTiling name = *reinterpret_cast<RegisteredTiling*>(address)
