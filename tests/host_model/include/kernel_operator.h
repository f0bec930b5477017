// Tilewright's own host model of the Ascend C calls that it emits. It is test support, and not Huawei's code.
// It shares nothing with the simulator, so each checks the other. It follows the vendor's implementation where
// that differs from the API reference, and refuses what CANN's debug checks refuse. It has only calls that every
// CANN release for the chip has.
//
// Calls are declared here and defined once in the .cpp files, so that a kernel compiles in a moment. For
// that, a tensor carries its element type as a value.
#pragma once
#include "model/cube.h"
#include "model/operators.h"
#include "model/pipes.h"
#include "model/registers.h"
#include "model/tensors.h"
#include "model/vector.h"

#define __global__
#define __vector__
#define __cube__
#define __mix__(cubes, vectors)
#define __schedmode__(mode)
#define ASCEND_IS_AIC (model::IsCubeCore())
#define ASCEND_IS_AIV (!model::IsCubeCore())
#define __aicore__
#define __gm__
