// RoIAlign and non-maximum suppression, as torchvision defines them.
//
// torchvision's kernels handle one number at a time, on one thread. These handle a group of
// channels or of boxes at once.

#include <algorithm>
#include <vector>

#include "common.h"

namespace {

// A sampling point along one axis: the offsets of its two neighbouring pixels, and their weights.
struct Point {
  Index offsets[2];
  float weights[2];
};

// Each of `bins` bins is the mean of `samples` points along each axis. A region is five numbers:
// the index of its image, and its left, top, right and bottom edge.
struct Pooling {
  Index height, width, channels, bins_down, bins_across, samples;
  float scale;
  bool aligned;

  Index bins() const { return bins_down * bins_across; }

  std::vector<Point> points(float from, float to, Index bins, Index pixels, Index step) const {
    const float shift = aligned ? 0.5f : 0.0f, start = from * scale - shift;
    const float extent = to * scale - shift - start;
    const float bin = (aligned ? extent : std::max(extent, 1.0f)) / bins;
    std::vector<Point> found(bins * samples, Point{});
    for (Index at = 0; at < bins * samples; ++at) {
      float place = start + at / samples * bin + (at % samples + 0.5f) * bin / samples;
      if (!(place >= -1 && place <= pixels)) continue;  // A point outside the image counts as 0.
      place = std::clamp(place, 0.0f, pixels - 1.0f);
      const Index low = Index(place), high = std::min(low + 1, pixels - 1);
      const float share = place - low;
      found[at] = {{low * step, high * step}, {(1 - share) / samples, share / samples}};
    }
    return found;
  }

  // Calls `visit(bin, offset, weight)` for each pixel that contributes to a bin of the region.
  template <class Visit>
  INLINE void for_each_pixel(const float* region, Visit visit) const {
    const auto rows = points(region[2], region[4], bins_down, height, width * channels);
    const auto columns = points(region[1], region[3], bins_across, width, channels);
    const Index image = Index(region[0]) * height * width * channels;
    for (Index down = 0; down < bins_down; ++down)
      for (Index across = 0; across < bins_across; ++across)
        for (Index y = down * samples; y < (down + 1) * samples; ++y)
          for (Index x = across * samples; x < (across + 1) * samples; ++x) {
            UNROLLED
            for (int corner = 0; corner < 4; ++corner)
              visit(down * bins_across + across,
                    image + rows[y].offsets[corner / 2] + columns[x].offsets[corner % 2],
                    rows[y].weights[corner / 2] * columns[x].weights[corner % 2]);
          }
  }
};

INLINE void add_scaled(float* to, const float* from, float weight, Index count) {
  for (Index at = 0; at < count; at += kLanes)
    *(Vector*)(to + at) += weight * *(Vector*)(from + at);
}

// Copies a matrix with `rows` rows of `columns` numbers, transposed.
void transpose(const float* from, Index rows, Index columns, float* to) {
  for (Index column = 0; column < columns; ++column)
    for (Index row = 0; row < rows; ++row) to[column * rows + row] = from[row * columns + column];
}

}  // namespace

// `x` is channels-last. `y` is not, because torchvision's result is not.
extern "C" void roi_align_forward(Index threads, Index height, Index width, Index channels,
                                  double scale, Index bins_down, Index bins_across, Index samples,
                                  Index aligned, Index count, const float* regions, const float* x,
                                  float* y) {
  const Pooling pooling{height, width, channels, bins_down, bins_across,
                        samples, float(scale), aligned != 0};
  const Index size = pooling.bins() * channels;
  in_parallel(count, threads, [&](Index, Index begin, Index end) {
    std::vector<float> sums;
    for (Index region = begin; region < end; ++region) {
      sums.assign(size, 0);
      pooling.for_each_pixel(regions + 5 * region, [&](Index bin, Index offset, float weight) {
        add_scaled(&sums[bin * channels], x + offset, weight, channels);
      });
      transpose(sums.data(), pooling.bins(), channels, y + region * size);
    }
  });
}

// Adds to `dx`. Each thread takes its own channels, so no two write to one place.
extern "C" void roi_align_backward(Index threads, Index height, Index width, Index channels,
                                   double scale, Index bins_down, Index bins_across, Index samples,
                                   Index aligned, Index count, const float* regions,
                                   const float* dy, float* dx) {
  const Pooling pooling{height, width, channels, bins_down, bins_across,
                        samples, float(scale), aligned != 0};
  in_parallel(channels / kLanes, threads, [&](Index, Index begin, Index end) {
    const Index first = begin * kLanes, own = (end - begin) * kLanes;
    std::vector<float> by_bin(pooling.bins() * own);
    for (Index region = 0; own && region < count; ++region) {
      const float* gradients = dy + (region * channels + first) * pooling.bins();
      transpose(gradients, own, pooling.bins(), by_bin.data());
      pooling.for_each_pixel(regions + 5 * region, [&](Index bin, Index offset, float weight) {
        add_scaled(dx + offset + first, &by_bin[bin * own], weight, own);
      });
    }
  });
}

// `edges` has five rows of `count` numbers, by falling score: the boxes' left, top, right and
// bottom edges, and their areas. Clears `kept` for each box that an earlier kept one overlaps.
extern "C" void suppress(Index, Index count, double threshold, const float* edges, int32_t* kept) {
  const float *left = edges, *top = left + count, *right = top + count, *bottom = right + count;
  const float* area = bottom + count;
  for (Index best = 0; best < count; ++best) {
    if (!kept[best]) continue;
    const float l = left[best], t = top[best], r = right[best], b = bottom[best], a = area[best];
#pragma omp simd
    for (Index at = best + 1; at < count; ++at) {
      const float across = (right[at] < r ? right[at] : r) - (left[at] > l ? left[at] : l);
      const float down = (bottom[at] < b ? bottom[at] : b) - (top[at] > t ? top[at] : t);
      const float shared = (across > 0) & (down > 0) ? across * down : 0;
      kept[at] &= !(shared / (a + area[at] - shared) > threshold);
    }
  }
}
