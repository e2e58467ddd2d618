// BatchNorm in training, with a backward pass that can include the ReLU after it.
//
// These layers are limited by memory, so the aim is few passes over the activations. Where a second
// pass is needed it runs backwards, and so begins with the values that are still in the cache.

#include <algorithm>
#include <cmath>
#include <vector>

#include "common.h"

namespace {

// A batch, seen as a run of stripes. A stripe is a few whole pixels, so that the loop over a stripe
// is long enough to vectorise, whatever the number of channels.
struct Stripes {
  Index pixels, channels, threads;
  Index length = channels * ((128 + channels - 1) / channels);
  Index count = (pixels * channels + length - 1) / length;

  Index size(Index stripe) const { return std::min(length, pixels * channels - stripe * length); }

  // One value for each place in a stripe, from one value for each channel.
  template <class OfChannel>
  std::vector<float> spread(OfChannel value) const {
    std::vector<float> values(length);
    for (Index at = 0; at < length; ++at)
      values[at] = at < channels ? value(at) : values[at - channels];
    return values;
  }

  // Returns two sums for each channel: all first sums, then all second sums.
  // `add(start, size, first, second)` adds one stripe's terms to its places in `first` and
  // `second`.
  template <class Add>
  std::vector<double> sum(Add add) const {
    constexpr Index kFloatTerms = 64;  // Longer sums are kept in double precision.
    std::vector<double> partial(threads * 2 * length), totals(2 * channels);
    in_parallel(count, threads, [&](Index thread, Index begin, Index end) {
      std::vector<float> sums(2 * length);
      for (Index first = begin; first < end; first += kFloatTerms) {
        for (Index stripe = first; stripe < std::min(first + kFloatTerms, end); ++stripe)
          add(stripe * length, size(stripe), sums.data(), sums.data() + length);
        for (Index at = 0; at < 2 * length; ++at) partial[thread * 2 * length + at] += sums[at];
        std::fill(sums.begin(), sums.end(), 0.f);
      }
    });
    for (Index at = 0; at < threads * 2 * length; at += channels)
      for (Index channel = 0; channel < channels; ++channel)
        totals[at / length % 2 * channels + channel] += partial[at + channel];
    return totals;
  }

  // Visits the last part of the batch first. Within a part it goes forwards, which reads faster.
  template <class Visit>
  void backwards(Visit visit) const {
    const Index part = (1 << 16) / length + 1;
    in_parallel(count, threads, [&](Index, Index begin, Index end) {
      for (; end > begin; end -= part)
        for (Index stripe = std::max(begin, end - part); stripe < end; ++stripe)
          visit(stripe * length, size(stripe));
    });
  }
};

// The backward pass finds the ReLU's mask by calling this again, so it must round in one way only.
inline float normalized(float centred, float scale, float shift) {
  return std::fma(centred, scale, shift);
}

template <class T>
void forward(const Stripes& batch, const T* x, const float* weight, const float* bias, double eps,
             T* y, float* statistics) {
  const Index channels = batch.channels;
  float *mean = statistics, *variance = mean + channels, *inverse_std = variance + channels;
  // One pass finds both moments. They are taken around a rough mean, because the variance would
  // otherwise be the small difference of two large numbers.
  const auto rough = batch.spread([&](Index channel) {
    // A step of a large prime reaches different places in different images, whatever their size.
    constexpr Index kSamples = 16, kStep = 2654435761;
    float total = 0;
    for (Index sample = 0; sample < kSamples; ++sample)
      total += load(x + (sample * kStep + batch.pixels / 3) % batch.pixels * channels + channel);
    return total / kSamples;
  });
  const auto sums = batch.sum([&](Index start, Index size, float* plain, float* squares) {
    prefetch_ahead(x + start, size);
#pragma omp simd
    for (Index at = 0; at < size; ++at) {
      float centred = load(x + start + at) - rough[at];
      plain[at] += centred;
      squares[at] += centred * centred;
    }
  });
  for (Index channel = 0; channel < channels; ++channel) {
    double offset = sums[channel] / batch.pixels;
    double biased = std::max(sums[channels + channel] / batch.pixels - offset * offset, 0.0);
    mean[channel] = rough[channel] + offset;
    variance[channel] = biased * batch.pixels / (batch.pixels - 1);
    inverse_std[channel] = 1 / std::sqrt(biased + eps);
  }
  const auto centre = batch.spread([&](Index c) { return mean[c]; });
  const auto scale = batch.spread([&](Index c) { return inverse_std[c] * weight[c]; });
  const auto shift = batch.spread([&](Index c) { return bias[c]; });
  batch.backwards([&](Index start, Index size) {
    prefetch_ahead(x + start, size);
    prefetch_ahead(y + start, size);
#pragma omp simd
    for (Index at = 0; at < size; ++at)
      store(y + start + at, normalized(load(x + start + at) - centre[at], scale[at], shift[at]));
  });
}

template <class T, bool kThroughRelu>
void backward(const Stripes& batch, const T* x, const T* dy, const float* weight, const float* bias,
              const float* statistics, T* dx, float* dweight, float* dbias) {
  const Index channels = batch.channels;
  const float *mean = statistics, *inverse_std = statistics + 2 * channels;
  const auto centre = batch.spread([&](Index c) { return mean[c]; });
  const auto scale = batch.spread([&](Index c) { return inverse_std[c] * weight[c]; });
  const auto shift = batch.spread([&](Index c) { return bias[c]; });
  auto masked = [&](float gradient, float centred, Index at) {
    return kThroughRelu && normalized(centred, scale[at], shift[at]) <= 0 ? 0.f : gradient;
  };
  const auto sums = batch.sum([&](Index start, Index size, float* plain, float* weighted) {
    prefetch_ahead(x + start, size);
    prefetch_ahead(dy + start, size);
#pragma omp simd
    for (Index at = 0; at < size; ++at) {
      float centred = load(x + start + at) - centre[at];
      float gradient = masked(load(dy + start + at), centred, at);
      plain[at] += gradient;
      weighted[at] += gradient * centred;
    }
  });
  for (Index channel = 0; channel < channels; ++channel) {
    dbias[channel] = sums[channel];
    dweight[channel] = sums[channels + channel] * inverse_std[channel];
  }
  const auto offset = batch.spread([&](Index c) { return dbias[c] / batch.pixels; });
  const auto slope =
      batch.spread([&](Index c) { return dweight[c] * inverse_std[c] / batch.pixels; });
  batch.backwards([&](Index start, Index size) {
    prefetch_ahead(x + start, size);
    prefetch_ahead(dy + start, size);
    prefetch_ahead(dx + start, size);
#pragma omp simd
    for (Index at = 0; at < size; ++at) {
      float centred = load(x + start + at) - centre[at];
      float gradient = masked(load(dy + start + at), centred, at);
      store(dx + start + at, (gradient - offset[at] - centred * slope[at]) * scale[at]);
    }
  });
}

}  // namespace

// `statistics` receives three rows: the mean, the unbiased variance and 1 / sqrt(variance + eps).
extern "C" void batch_norm_forward(Index threads, Index bfloat16, Index pixels, Index channels,
                                   double eps, void* x, float* weight, float* bias, void* y,
                                   float* statistics) {
  with_type(bfloat16, [&](auto number) {
    using T = decltype(number);
    forward({pixels, channels, threads}, (T*)x, weight, bias, eps, (T*)y, statistics);
  });
}

extern "C" void batch_norm_backward(Index threads, Index bfloat16, Index pixels, Index channels,
                                    Index through_relu, void* x, void* dy, float* weight,
                                    float* bias, float* statistics, void* dx, float* dweight,
                                    float* dbias) {
  with_type(bfloat16, [&](auto number) {
    using T = decltype(number);
    auto run = through_relu ? backward<T, true> : backward<T, false>;
    run({pixels, channels, threads}, (T*)x, (T*)dy, weight, bias, statistics, (T*)dx, dweight,
        dbias);
  });
}
