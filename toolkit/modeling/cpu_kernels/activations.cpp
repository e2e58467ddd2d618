// Activation functions in bfloat16. torch widens each number to float32, computes, and rounds the
// result, which takes longer than reading the memory does. ReLU needs only a look at the bits. For
// any other function, a table can hold the results for all 65,536 bfloat16 numbers.

#include <algorithm>

#include "common.h"

namespace {

// Whether a number is zero or negative. A NaN is not, so it passes a ReLU as it does in torch.
inline bool is_cut(uint16_t bits) {
  constexpr uint16_t kSign = 0x8000, kInfinity = 0x7F80;
  return (bits == 0) | (uint16_t(bits - kSign) <= kInfinity);
}

}  // namespace

// Copies `values` to `result`, with zeros where `gate` is not positive. The arrays may be the same.
// This is the forward pass if both inputs are the activations, and the backward pass if `values`
// are the gradients.
extern "C" void gate_bfloat16(Index threads, Index count, uint16_t* gate, uint16_t* values,
                              uint16_t* result) {
  constexpr Index kRun = 256;
  in_parallel(count, threads, [=](Index, Index begin, Index end) {
    for (Index start = begin; start < end; start += kRun) {
      prefetch_ahead(gate + start, kRun);
      if (values != gate) prefetch_ahead(values + start, kRun);
      if (result != gate) prefetch_ahead(result + start, kRun);
      const Index stop = std::min(start + kRun, end);
#pragma omp simd
      for (Index at = start; at < stop; ++at)
        result[at] = values[at] & -uint16_t(!is_cut(gate[at]));
    }
  });
}

extern "C" void look_up(Index threads, Index count, uint16_t* table, uint16_t* x, uint16_t* y) {
  in_parallel(count, threads, [=](Index, Index begin, Index end) {
  UNROLLED for (Index at = begin; at < end; ++at) y[at] = table[x[at]];
  });
}

extern "C" void multiply_by_table(Index threads, Index count, float* slopes, uint16_t* x,
                                  BFloat16* dy, BFloat16* dx) {
  constexpr Index kRun = 256;
  in_parallel(count, threads, [=](Index, Index begin, Index end) {
    float found[kRun];
    for (Index start = begin; start < end; start += kRun) {
      const Index size = std::min(kRun, end - start);
      prefetch_ahead(x + start, kRun), prefetch_ahead(dy + start, kRun);
      UNROLLED for (Index at = 0; at < size; ++at) found[at] = slopes[x[start + at]];
#pragma omp simd
      for (Index at = 0; at < size; ++at) store(dx + start + at, load(dy + start + at) * found[at]);
    }
  });
}
