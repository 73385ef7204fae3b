// For a tree without FBGEMM. ATen/native/cpu/utils.h, which most kernels include, needs only these functions of it.
// The calls still go to the SDK's own FBGEMM.
#pragma once
#include <cstdint>

namespace fbgemm {
bool fbgemmSupportedCPU();
template <typename T>
void transpose_simd(std::int64_t, std::int64_t, const T*, std::int64_t, T*, std::int64_t);
}
