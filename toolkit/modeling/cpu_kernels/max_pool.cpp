// Max-pooling over 2×2 windows that do not overlap.
//
// The place of each maximum is kept in one byte, where torch keeps eight. The backward pass writes
// each gradient once, where torch clears the gradients first.

#include "common.h"

namespace {

// Pixels per window are numbered row by row, from 0 to 3. A last odd row or column is in no window.
struct Images {
  Index count, height, width, channels;

  Index rows() const { return count * (height / 2); }
  Index input_of(Index row) const {
    return (row / (height / 2) * height + row % (height / 2) * 2) * width * channels;
  }
  Index output_of(Index row) const { return row * (width / 2) * channels; }
  Index pixel(int place) const { return (place / 2 * width + place % 2) * channels; }
};

constexpr Index kGroup = 16;  // The number of channels is a multiple of this.

template <class T>
void forward_row(const Images images, const T* __restrict x, T* __restrict y,
                 uint8_t* __restrict places) {
  const Index channels = images.channels;
  for (Index window = 0; window < images.width / 2; ++window) {
    prefetch_ahead(x + 4 * window * channels, 4 * channels, 2 * images.pixel(2) * sizeof(T));
    for (Index first = 0; first < channels; first += kGroup) {
      const T* from = x + 2 * window * channels + first;
      float best[kGroup];
      int32_t chosen[kGroup];
#pragma omp simd
      for (Index at = 0; at < kGroup; ++at) {
        float highest = load(from + at);
        int32_t its_place = 0;
#pragma GCC unroll 3
        for (int place = 1; place < 4; ++place) {
          float value = load(from + images.pixel(place) + at);
          bool wins = (value > highest) | (value != value);  // As in torch, a NaN always wins.
          highest = wins ? value : highest;
          its_place = wins ? place : its_place;
        }
        best[at] = highest, chosen[at] = its_place;
      }
      const Index to = window * channels + first;
#pragma omp simd
      for (Index at = 0; at < kGroup; ++at) store(y + to + at, best[at]);
#pragma omp simd
      for (Index at = 0; at < kGroup; ++at) places[to + at] = chosen[at];
    }
  }
}

// `Bits` is an integer as wide as the gradients, which are only moved and never computed with.
template <class Bits>
void backward_row(const Images images, const Bits* __restrict dy, const uint8_t* __restrict places,
                  Bits* __restrict dx) {
  const Index channels = images.channels;
  for (Index window = 0; window < images.width / 2; ++window) {
    prefetch_ahead(dx + 4 * window * channels, 4 * channels, 2 * images.pixel(2) * sizeof(Bits));
    for (Index first = 0; first < channels; first += kGroup) {
      const Index from = window * channels + first;
#pragma GCC unroll 4
      for (int place = 0; place < 4; ++place) {
        Bits* to = dx + 2 * window * channels + first + images.pixel(place);
#pragma omp simd
        for (Index at = 0; at < kGroup; ++at)
          to[at] = dy[from + at] & -Bits(places[from + at] == place);
      }
    }
  }
  for (Index row = 0; row < 2 * (images.width % 2); ++row)
    std::memset(dx + ((row + 1) * images.width - 1) * channels, 0, channels * sizeof(Bits));
}

}  // namespace

extern "C" void max_pool_forward(Index threads, Index bfloat16, Index count, Index height,
                                 Index width, Index channels, void* x, void* y, uint8_t* places) {
  const Images images{count, height, width, channels};
  with_type(bfloat16, [&](auto number) {
    using T = decltype(number);
    in_parallel(images.rows(), threads, [&](Index, Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        Index to = images.output_of(row);
        forward_row(images, (T*)x + images.input_of(row), (T*)y + to, places + to);
      }
    });
  });
}

extern "C" void max_pool_backward(Index threads, Index bfloat16, Index count, Index height,
                                  Index width, Index channels, void* dy, uint8_t* places,
                                  void* dx) {
  const Images images{count, height, width, channels};
  with_type(bfloat16, [&](auto number) {
    using Bits = std::conditional_t<sizeof(number) == 2, uint16_t, uint32_t>;
    in_parallel(images.rows(), threads, [&](Index, Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        Index from = images.output_of(row);
        Bits* to = (Bits*)dx + images.input_of(row);
        backward_row(images, (Bits*)dy + from, places + from, to);
        if (height % 2 && (row + 1) % (height / 2) == 0)
          std::memset(to + 2 * width * channels, 0, width * channels * sizeof(Bits));
      }
    });
  });
}
