// Of the high-level product, only what CANN's wrapper of a mixed kernel calls on A2.
#pragma once
#include <stdint.h>

namespace matmul {
inline void clearWorkspace(uint8_t*) {}
}  // namespace matmul
