// 3×3 convolutions of stride 1 and padding 1, by Winograd's method. The images are stored in
// float32 or bfloat16, and all arithmetic is in float32.
//
// Each of the 36 "terms" of a transformed tile is a matrix product of its own, over a block of
// tiles that fits in the cache.

#include <algorithm>
#include <memory>
#include <vector>

#include "vectors.h"
#include "winograd.h"

namespace {

constexpr Index kTiles = 16;  // Tiles in a block.
constexpr Index kCacheLine = 64;

// How many blocks are multiplied together. The transformed filters of a wide layer do not stay in a
// core's cache, so each pass over them has to serve more tiles.
Index blocks_per_pass(Index inputs, Index outputs, Index available) {
  return std::max<Index>(1, std::min(inputs * outputs / (64 * 64), available));
}

// One matrix for each term. The order in memory is [panel of `kTiles` rows][group of columns][term]
// [row], so the compiler knows the distance from one term to the next.
struct Matrices {
  static constexpr Index kTermStep = kTiles + 1;  // The spare keeps terms in different cache sets.
  static constexpr Index kGroupStep = kTerms * kTermStep;
  Index rows, groups;
  Index bytes = rows / kTiles * groups * kGroupStep * sizeof(Vector);
  std::unique_ptr<char[]> memory{new char[bytes + kCacheLine]};
  Vector* vectors = (Vector*)((uintptr_t(memory.get()) / kCacheLine + 1) * kCacheLine);

  Vector* at(Index term, Index group, size_t row) const {
    return vectors + (row / kTiles * groups + group) * kGroupStep + term * kTermStep + row % kTiles;
  }
  auto reader(Index group, Index row) const {
    return [first = at(0, group, row)](int y, int x) {
      return first[(y * kInputs + x) * kTermStep];
    };
  }
  auto writer(Index group, Index row) const {
    return [first = at(0, group, row)](int y, int x, Vector value) {
      first[(y * kInputs + x) * kTermStep] = value;
    };
  }
};

// A square of pixels, of which only the rows and columns in these ranges are inside the image.
template <class T>
struct Square {
  T* corner;
  Index row_step, pixel_step, top, bottom, left, right;

  T* at(int y, int x, Index group) const {
    return corner + y * row_step + x * pixel_step + group * kLanes;
  }
};

template <class T>
struct Images {
  T* values;
  Index count, height, width, groups;
  Index down = (height + kOutputs - 1) / kOutputs, across = (width + kOutputs - 1) / kOutputs;
  Index blocks = (count * down * across + kTiles - 1) / kTiles;
  std::vector<T> padding = std::vector<T>(kInputs * groups * kLanes);  // A row of a tile.

  // Calls `visit(row, square)` for each tile of `length` blocks, widened by `margin` pixels.
  // Tiles are numbered row by row through all images, and the last block can run past the end.
  template <class Visit>
  INLINE void each_tile(Index block, Index length, Index margin, Visit visit) const {
    const Index first = block * kTiles, channels = groups * kLanes;
    Index image = first / across / down, y = first / across % down * kOutputs;
    Index x = first % across * kOutputs;
    for (Index row = 0; row < length * kTiles; ++row) {
      const Index top = y - margin, left = x - margin, bottom = image < count ? height - top : 0;
      T* corner = values + ((image * height + top) * width + left) * channels;
      visit(row, Square<T>{corner, width * channels, channels, -top, bottom, -left, width - left});
      if ((x += kOutputs) < width) continue;
      x = 0;
      if ((y += kOutputs) >= height) y = 0, ++image;
    }
  }
};

// Fetches a block's pixels into the cache, a part with each term. Multiplying reads nothing from
// main memory, so the processor can do both at once.
struct Prefetcher {
  uintptr_t next;
  Index lines_per_term;

  // Tiles with a `margin` reach that many rows further down, and the rows above are in the cache.
  template <class T>
  Prefetcher(const Images<T>& images, Index block, Index margin) {
    const Index tile = block * kTiles, band = tile / images.across;
    const Index row = band / images.down * images.height + band % images.down * kOutputs + margin;
    const Index pixel_bytes = images.groups * kLanes * sizeof(T), tile_pixels = kOutputs * kOutputs;
    const Index pixel = row * images.width + tile % images.across * tile_pixels;
    const Index lines = images.values ? kTiles * tile_pixels * pixel_bytes / kCacheLine : 0;
    next = uintptr_t(images.values) + pixel * pixel_bytes;
    lines_per_term = (lines + kTerms - 1) / kTerms;
  }

  INLINE void advance() {
    for (Index line = 0; line < lines_per_term; ++line, next += kCacheLine)
      __builtin_prefetch((const void*)next, 0, 2);
  }
};

// Transforms the tiles of `blocks` blocks, from the `first` on, into rows of `terms`.
template <class Transform, class T>
void read_tiles(const Images<T>& images, Index first, Index blocks, const Matrices& terms) {
  constexpr int kSide = Transform::kFrom;
  const T* padding = images.padding.data();
  images.each_tile(first, blocks, (kSide - kOutputs) / 2, [&](Index row, const Square<T> square) {
    const T* rows[kSide];
    UNROLLED for (int y = 0; y < kSide; ++y)
      rows[y] = y >= square.top && y < square.bottom ? square.at(y, 0, 0) : padding;
    auto has_column = [&](int x) { return x >= square.left && x < square.right; };
    for (Index group = 0; group < images.groups; ++group) {
      auto read = [&](int y, int x) {
        return load_vector(rows[y] + x * square.pixel_step + group * kLanes);
      };
      transform<Transform>(read, terms.writer(group, row), has_column);
    }
  });
}

template <class T>
void write_tiles(const Matrices& terms, const Vector* bias, Index first, Index blocks,
                 const Images<T>& images) {
  images.each_tile(first, blocks, 0, [&](Index row, const Square<T> square) {
    const bool whole = square.bottom >= kOutputs && square.right >= kOutputs;
    for (Index group = 0; group < images.groups; ++group) {
      const Vector added = bias ? bias[group] : Vector{};
      auto inside = [&](int y, int x, Vector value) {
        store_vector(square.at(y, x, group), value + added);
      };
      auto clipped = [&](int y, int x, Vector value) {
        if (y < square.bottom && x < square.right) inside(y, x, value);
      };
      if (whole) transform<ToOutputs>(terms.reader(group, row), inside);
      else transform<ToOutputs>(terms.reader(group, row), clipped);
    }
  });
}

// Calls `visit(group, row, square)` for each vector of one panel of the filters, whose layout is
// [3][3][row][column].
template <class Visit>
void each_filter(float* filters, const Matrices& terms, Index panel, Visit visit) {
  const Index columns = terms.groups * kLanes, tap = terms.rows * columns;
  for (Index group = 0; group < terms.groups; ++group)
    for (Index row = panel * kTiles; row < (panel + 1) * kTiles; ++row)
      visit(group, row, Square<float>{filters + row * columns, kTaps * tap, tap});
}

Matrices transform_filters(Index threads, float* filters, Index inputs, Index outputs) {
  Matrices terms{inputs, outputs / kLanes};
  in_parallel(inputs / kTiles, threads, [&](Index, Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel)
      each_filter(filters, terms, panel, [&](Index group, Index row, const Square<float> taps) {
        auto read = [&](int y, int x) { return load_vector(taps.at(y, x, group)); };
        transform<FromFilters>(read, terms.writer(group, row));
      });
  });
  return terms;
}

// Adds the gradient of the transformed filters to that of the filters.
void add_to_filters(const Matrices& terms, float* filters) {
  for (Index panel = 0; panel < terms.rows / kTiles; ++panel)
    each_filter(filters, terms, panel, [&](Index group, Index row, const Square<float> taps) {
      auto add = [&](int y, int x, Vector value) {
        store_vector(taps.at(y, x, group), load_vector(taps.at(y, x, group)) + value);
      };
      transform<ToFilters>(terms.reader(group, row), add);
    });
}

// out = left × right for one term, or out += leftᵀ × right if `kTransposed`. The rows of `left` are
// tiles, of which the first `tiles` are in use. The sums for `kWidth` groups of columns fill half
// of the vector registers.
template <bool kTransposed, Index kWidth>
void multiply_by(const Matrices& left, const Matrices& right, const Matrices& out, Index term,
                 Index tiles) {
  constexpr Index kRows = kLanes / kWidth, kRowStep = kTransposed ? 1 : kLanes;
  constexpr Index kGroup = Matrices::kGroupStep;
  const Index depth = kTransposed ? tiles : right.rows, rows = kTransposed ? out.rows : tiles;
  const Index numbers_step = (kTransposed ? left.groups * kLanes : kTiles) * kGroup;
  for (Index group = 0; group < out.groups; group += kWidth)
    for (Index first = 0; first < rows; first += kRows) {
      Vector sums[kRows][kWidth] = {};
      const Vector* vectors = right.at(term, group, 0);
      const float* numbers = kTransposed ? (float*)left.at(term, first / kLanes, 0) + first % kLanes
                                         : (float*)left.at(term, 0, first);
      for (Index start = 0; start < depth; start += kTiles) {
        UNROLLED for (Index step = 0; step < kTiles; ++step) {
          const Index at =
              kTransposed ? step * kLanes : step / kLanes * kGroup * kLanes + step % kLanes;
          UNROLLED for (Index row = 0; row < kRows; ++row)
            UNROLLED for (Index column = 0; column < kWidth; ++column)
              sums[row][column] += numbers[at + row * kRowStep] * vectors[column * kGroup + step];
        }
        vectors += right.groups * kGroup, numbers += numbers_step;
      }
      UNROLLED for (Index column = 0; column < kWidth; ++column) {
        Vector* to = out.at(term, group, first) + column * kGroup;
        UNROLLED for (Index row = 0; row < kRows; ++row)
          to[row] = kTransposed ? to[row] + sums[row][column] : sums[row][column];
      }
    }
}

template <bool kTransposed>
void multiply(const Matrices& left, const Matrices& right, const Matrices& out, Index term,
              Index blocks) {
  if (out.groups % 2) multiply_by<kTransposed, 1>(left, right, out, term, blocks * kTiles);
  else multiply_by<kTransposed, 2>(left, right, out, term, blocks * kTiles);
}

template <class T>
void forward(Index threads, const Images<T>& x, const Matrices& weights, const Vector* bias,
             const Images<T>& y) {
  in_parallel(x.blocks, threads, [&](Index, Index begin, Index end) {
    const Index most = blocks_per_pass(x.groups * kLanes, y.groups * kLanes, end - begin);
    const Matrices tiles{most * kTiles, x.groups}, products{most * kTiles, y.groups};
    for (Index first = begin; first < end; first += most) {
      const Index blocks = std::min(most, end - first);
      read_tiles<FromInputs>(x, first, blocks, tiles);
      Prefetcher coming_x{x, first + blocks, 1}, coming_y{y, first, 0};
      for (Index term = 0; term < kTerms; ++term) {
        coming_x.advance(), coming_y.advance();
        multiply<false>(tiles, weights, products, term, blocks);
      }
      write_tiles(products, bias, first, blocks, y);
    }
  });
}

template <class T>
void backward(Index threads, const Images<T>& x, const Images<T>& dy, const Matrices& weights,
              const Images<T>& dx, float* dreversed) {
  constexpr Index kPassesPerSum = 32;  // Short sums round less than one long sum would.
  const Index inputs = x.groups * kLanes, outputs = dy.groups * kLanes;
  in_parallel(x.blocks, threads, [&](Index thread, Index begin, Index end) {
    const Index most = blocks_per_pass(inputs, outputs, end - begin);
    const Matrices tiles{most * kTiles, x.groups}, gradients{most * kTiles, dy.groups};
    const Matrices sums{outputs, x.groups};
    bool sum_begins = true;
    for (Index first = begin; first < end; first += most) {
      const Index blocks = std::min(most, end - first), next = first + blocks;
      if (sum_begins) std::memset(sums.vectors, 0, sums.bytes);
      read_tiles<FromInputs>(dy, first, blocks, gradients);
      read_tiles<FromOutputs>(x, first, blocks, tiles);
      Prefetcher coming_x{x, next, 0}, coming_dy{dy, next, 1}, coming_dx{dx, first, 0};
      for (Index term = 0; term < kTerms; ++term) {
        coming_x.advance(), coming_dx.advance();
        multiply<true>(gradients, tiles, sums, term, blocks);
        coming_dy.advance();
        // This term of `x` has been used, so its place can take the same term of `dx`.
        if (dx.values) multiply<false>(gradients, weights, tiles, term, blocks);
      }
      if (dx.values) write_tiles(tiles, nullptr, first, blocks, dx);
      // Counting back from the end makes the last pass end a sum.
      sum_begins = (end - 1 - first) / most % kPassesPerSum == 0;
      if (sum_begins) add_to_filters(sums, dreversed + thread * kTaps * kTaps * outputs * inputs);
    }
  });
}

}  // namespace

// Both channel counts are multiples of 16. `bias` may be null.
extern "C" void convolve(Index threads, Index bfloat16, Index count, Index height, Index width,
                         Index inputs, Index outputs, void* x, float* filters, Vector* bias,
                         void* y) {
  const Matrices weights = transform_filters(threads, filters, inputs, outputs);
  with_type(bfloat16, [&](auto number) {
    using T = decltype(number);
    forward<T>(threads, {(T*)x, count, height, width, inputs / kLanes}, weights, bias,
               {(T*)y, count, height, width, outputs / kLanes});
  });
}

// The input's gradient is the convolution of `dy` with the `reversed` filters, whose layout is
// [3][3][output][input]. The gradient of those filters needs the same transformed tiles of `dy`, so
// one pass finds both. Each thread adds its part of that gradient to its own zeros in `dreversed`.
// `dx` may be null.
extern "C" void convolve_backward(Index threads, Index bfloat16, Index count, Index height,
                                  Index width, Index inputs, Index outputs, void* x, void* dy,
                                  float* reversed, void* dx, float* dreversed) {
  const Matrices weights = transform_filters(threads, reversed, outputs, inputs);
  with_type(bfloat16, [&](auto number) {
    using T = decltype(number);
    backward<T>(threads, {(T*)x, count, height, width, inputs / kLanes},
                {(T*)dy, count, height, width, outputs / kLanes}, weights,
                {(T*)dx, count, height, width, inputs / kLanes}, dreversed);
  });
}
