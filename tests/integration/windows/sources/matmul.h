// Tensor arithmetic through torch_cpu.dll's C interface, which needs no C++ standard library.
#pragma once

extern "C" {
__declspec(dllimport) int printf(const char*, ...);
__declspec(dllimport) int getchar();
__declspec(dllimport) int fflush(void*);
__declspec(dllimport) int aoti_torch_dtype_float32();
__declspec(dllimport) int aoti_torch_device_type_cpu();
__declspec(dllimport) int aoti_torch_create_tensor_from_blob(void*, long long, const long long*, const long long*,
                                                             long long, int, int, int, void**);
__declspec(dllimport) int aoti_torch_cpu_mm_out(void*, void*, void*);
}

inline void* matrix_over(float* values) {
  static const long long sizes[] = {2, 2}, strides[] = {2, 1};
  void* tensor;
  aoti_torch_create_tensor_from_blob(values, 2, sizes, strides, 0, aoti_torch_dtype_float32(),
                                     aoti_torch_device_type_cpu(), 0, &tensor);
  return tensor;
}

// Prints the square of the matrix [[first, 2], [3, 4]].
inline void print_square(float first) {
  float in[] = {first, 2, 3, 4}, out[4];
  aoti_torch_cpu_mm_out(matrix_over(out), matrix_over(in), matrix_over(in));
  printf("%g %g %g %g\n", out[0], out[1], out[2], out[3]);
  fflush(nullptr);
}
