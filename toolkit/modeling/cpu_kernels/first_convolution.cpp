// 3×3 convolutions of stride 1 and padding 1 in float32, for images of one or three channels.
//
// With so few inputs, all filters of a group of outputs fit in registers, and the direct method
// runs at the speed at which its outputs can be written.

#include <algorithm>
#include <vector>

#include "common.h"

namespace {

// One image at a time, with a border of zeros.
template <Index kChannels>
struct PaddedImage {
  static constexpr Index kTaps = 9 * kChannels;
  Index height, width;
  Index row_length = (width + 2) * kChannels;
  std::vector<float> values = std::vector<float>((height + 2) * row_length);

  void read(const float* images, Index image) {
    for (Index y = 0; y < height; ++y)
      std::copy_n(images + (image * height + y) * width * kChannels, width * kChannels,
                  &values[(y + 1) * row_length + kChannels]);
  }

  // Calls `visit(pixel, tap)` for each pixel, where `tap(i)` gives the i-th input of that pixel.
  template <class Visit>
  INLINE void each_pixel(Visit visit) const {
    for (Index y = 0; y < height; ++y)
      for (Index x = 0; x < width; ++x) {
        const float* corner = &values[y * row_length + x * kChannels];
        visit(y * width + x, [corner, step = row_length](int tap) {
          return corner[tap / (3 * kChannels) * step + tap % (3 * kChannels)];
        });
      }
  }
};

template <class Work>
void with_image(Index channels, Index height, Index width, Work work) {
  channels == 1 ? work(PaddedImage<1>{height, width}) : work(PaddedImage<3>{height, width});
}

}  // namespace

// The arguments are those of `convolve`.
extern "C" void first_convolve(Index threads, Index count, Index height, Index width, Index inputs,
                               Index outputs, float* x, Vector* filters, Vector* bias, Vector* y) {
  const Index groups = outputs / kLanes;
  in_parallel(count, threads, [=](Index, Index begin, Index end) {
    with_image(inputs, height, width, [=](auto padded) {
      constexpr int kTaps = decltype(padded)::kTaps;
      for (Index image = begin; image < end; ++image) {
        padded.read(x, image);
        for (Index group = 0; group < groups; ++group) {
          Vector weights[kTaps], added = bias ? bias[group] : Vector{};
          for (int i = 0; i < kTaps; ++i) weights[i] = filters[i * groups + group];
          Vector* out = y + image * height * width * groups + group;
          padded.each_pixel([&](Index pixel, auto tap) {
            Vector sum = added;
            UNROLLED for (int i = 0; i < kTaps; ++i) sum += tap(i) * weights[i];
            prefetch_ahead(out + pixel * groups, 1);
            out[pixel * groups] = sum;
          });
        }
      }
    });
  });
}

// Each thread adds its part of the gradients to its own zeros in `dfilters` and `dbias`.
extern "C" void first_filter_gradient(Index threads, Index count, Index height, Index width,
                                      Index inputs, Index outputs, float* x, Vector* dy,
                                      Vector* dfilters, Vector* dbias) {
  const Index groups = outputs / kLanes;
  in_parallel(count, threads, [=](Index thread, Index begin, Index end) {
    with_image(inputs, height, width, [=](auto padded) {
      constexpr int kTaps = decltype(padded)::kTaps;
      for (Index image = begin; image < end; ++image) {
        padded.read(x, image);
        for (Index group = 0; group < groups; ++group) {
          Vector sums[kTaps] = {}, total = {};
          const Vector* gradients = dy + image * height * width * groups + group;
          padded.each_pixel([&](Index pixel, auto tap) {
            prefetch_ahead(gradients + pixel * groups, 1);
            const Vector gradient = gradients[pixel * groups];
            total += gradient;
            UNROLLED for (int i = 0; i < kTaps; ++i) sums[i] += tap(i) * gradient;
          });
          UNROLLED for (int i = 0; i < kTaps; ++i)
            dfilters[(thread * kTaps + i) * groups + group] += sums[i];
          dbias[thread * groups + group] += total;
        }
      }
    });
  });
}
