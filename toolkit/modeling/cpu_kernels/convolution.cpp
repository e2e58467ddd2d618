// 3×3 convolutions of stride 1 and padding 1 in float32, by Winograd's method.
//
// Each of the 36 "terms" of a transformed tile is a matrix product of its own, over a block of
// tiles that fits in the cache.

#include <memory>
#include <vector>

#include "winograd.h"

namespace {

constexpr Index kTiles = 16;  // Tiles in a block.
constexpr Index kCacheLine = 64;

// One matrix for each term, which starts as zeros. The order in memory is [panel of `kTiles` rows]
// [group of columns][term][row], so the compiler knows the distance from one term to the next.
struct Matrices {
  static constexpr Index kTermStep = kTiles + 1;  // The spare keeps terms in different cache sets.
  static constexpr Index kGroupStep = kTerms * kTermStep;
  Index rows, groups;
  Index bytes = rows / kTiles * groups * kGroupStep * sizeof(Vector);
  std::unique_ptr<char[]> memory{new char[bytes + kCacheLine]()};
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
struct Square {
  Vector* corner;
  Index row_step, pixel_step, top, bottom, left, right;

  Vector& at(int y, int x, Index group) const {
    return corner[y * row_step + x * pixel_step + group];
  }
};

struct Images {
  Vector* values;
  Index count, height, width, groups;
  Index down = (height + kOutputs - 1) / kOutputs, across = (width + kOutputs - 1) / kOutputs;
  Index blocks = (count * down * across + kTiles - 1) / kTiles;
  std::vector<float> padding = std::vector<float>(kInputs * groups * kLanes);  // A row of a tile.

  // Calls `visit(row in the block, square)` for each tile of a block, widened by `margin` pixels.
  // Tiles are numbered row by row through all images, and the last block can run past the end.
  template <class Visit>
  INLINE void each_tile(Index block, Index margin, Visit visit) const {
    const Index first = block * kTiles;
    Index image = first / across / down, y = first / across % down * kOutputs;
    Index x = first % across * kOutputs;
    for (Index row = 0; row < kTiles; ++row) {
      const Index top = y - margin, left = x - margin, bottom = image < count ? height - top : 0;
      Vector* corner = values + ((image * height + top) * width + left) * groups;
      visit(row, Square{corner, width * groups, groups, -top, bottom, -left, width - left});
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
  Prefetcher(const Images& images, Index block, Index margin) {
    const Index tile = block * kTiles, band = tile / images.across;
    const Index row = band / images.down * images.height + band % images.down * kOutputs + margin;
    const Index pixel_bytes = images.groups * sizeof(Vector), tile_pixels = kOutputs * kOutputs;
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

template <class Transform>
void read_tiles(const Images& images, Index block, const Matrices& terms) {
  constexpr int kSide = Transform::kFrom;
  const Vector* padding = (const Vector*)images.padding.data();
  images.each_tile(block, (kSide - kOutputs) / 2, [&](Index row, const Square square) {
    const Vector* rows[kSide];
    UNROLLED for (int y = 0; y < kSide; ++y)
      rows[y] = y >= square.top && y < square.bottom ? &square.at(y, 0, 0) : padding;
    auto has_column = [&](int x) { return x >= square.left && x < square.right; };
    for (Index group = 0; group < images.groups; ++group) {
      auto read = [&](int y, int x) { return rows[y][x * square.pixel_step + group]; };
      transform<Transform>(read, terms.writer(group, row), has_column);
    }
  });
}

void write_tiles(const Matrices& terms, const Vector* bias, Index block, const Images& images) {
  images.each_tile(block, 0, [&](Index row, const Square square) {
    const bool whole = square.bottom >= kOutputs && square.right >= kOutputs;
    for (Index group = 0; group < images.groups; ++group) {
      const Vector added = bias ? bias[group] : Vector{};
      auto inside = [&](int y, int x, Vector value) { square.at(y, x, group) = value + added; };
      auto clipped = [&](int y, int x, Vector value) {
        if (y < square.bottom && x < square.right) inside(y, x, value);
      };
      if (whole) transform<ToOutputs>(terms.reader(group, row), inside);
      else transform<ToOutputs>(terms.reader(group, row), clipped);
    }
  });
}

// Calls `visit(group, row, square)` for each vector of filters [3][3][input][output].
template <class Visit>
void each_filter(Vector* filters, const Matrices& terms, Visit visit) {
  const Index tap = terms.rows * terms.groups;
  for (Index group = 0; group < terms.groups; ++group)
    for (Index row = 0; row < terms.rows; ++row)
      visit(group, row, Square{filters + row * terms.groups, kTaps * tap, tap});
}

Matrices transform_filters(Vector* filters, Index inputs, Index outputs) {
  Matrices terms{inputs, outputs / kLanes};
  each_filter(filters, terms, [&](Index group, Index row, const Square taps) {
    auto read = [&](int y, int x) { return taps.at(y, x, group); };
    transform<FromFilters>(read, terms.writer(group, row));
  });
  return terms;
}

// out = left × right for one term, or out += leftᵀ × right if `kTransposed`. The rows of `left` are
// tiles. The sums for `kWidth` groups of columns fill half of the vector registers.
template <bool kTransposed, Index kWidth>
void multiply_by(const Matrices& left, const Matrices& right, const Matrices& out, Index term) {
  constexpr Index kRows = kLanes / kWidth, kRowStep = kTransposed ? 1 : kLanes;
  constexpr Index kGroup = Matrices::kGroupStep;
  const Index depth = kTransposed ? kTiles : right.rows, rows = kTransposed ? out.rows : kTiles;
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
        vectors += right.groups * kGroup, numbers += kTiles * kGroup;
      }
      UNROLLED for (Index column = 0; column < kWidth; ++column) {
        Vector* to = out.at(term, group, first) + column * kGroup;
        UNROLLED for (Index row = 0; row < kRows; ++row)
          to[row] = kTransposed ? to[row] + sums[row][column] : sums[row][column];
      }
    }
}

template <bool kTransposed>
void multiply(const Matrices& left, const Matrices& right, const Matrices& out, Index term) {
  if (out.groups % 2) multiply_by<kTransposed, 1>(left, right, out, term);
  else multiply_by<kTransposed, 2>(left, right, out, term);
}

}  // namespace

// Both channel counts are multiples of 16. `bias` may be null.
extern "C" void convolve(Index threads, Index count, Index height, Index width, Index inputs,
                         Index outputs, Vector* x_values, Vector* filters, Vector* bias,
                         Vector* y_values) {
  const Images x{x_values, count, height, width, inputs / kLanes};
  const Images y{y_values, count, height, width, outputs / kLanes};
  const Matrices weights = transform_filters(filters, inputs, outputs);
  in_parallel(x.blocks, threads, [&](Index, Index begin, Index end) {
    const Matrices tiles{kTiles, x.groups}, products{kTiles, y.groups};
    for (Index block = begin; block < end; ++block) {
      read_tiles<FromInputs>(x, block, tiles);
      Prefetcher coming_x{x, block + 1, 1}, coming_y{y, block, 0};
      for (Index term = 0; term < kTerms; ++term) {
        coming_x.advance(), coming_y.advance();
        multiply<false>(tiles, weights, products, term);
      }
      write_tiles(products, bias, block, y);
    }
  });
}

// The input's gradient is the convolution of `dy` with the `reversed` filters [3][3][output][input].
// The gradient of those filters needs the same transformed tiles of `dy`, so one pass finds both.
// Each thread adds its part of that gradient to its own zeros in `dreversed`. `dx_values` may be
// null.
extern "C" void convolve_backward(Index threads, Index count, Index height, Index width,
                                  Index inputs, Index outputs, Vector* x_values, Vector* dy_values,
                                  Vector* reversed, Vector* dx_values, Vector* dreversed) {
  constexpr Index kBlocksPerSum = 32;  // Short sums round less than one long sum would.
  const Images x{x_values, count, height, width, inputs / kLanes};
  const Images dx{dx_values, count, height, width, inputs / kLanes};
  const Images dy{dy_values, count, height, width, outputs / kLanes};
  const Matrices weights = transform_filters(reversed, outputs, inputs);
  in_parallel(x.blocks, threads, [&](Index thread, Index begin, Index end) {
    const Matrices tiles{kTiles, x.groups}, gradients{kTiles, dy.groups}, sums{outputs, x.groups};
    Vector* own = dreversed + thread * kTaps * kTaps * outputs * x.groups;
    for (Index block = begin; block < end; ++block) {
      read_tiles<FromInputs>(dy, block, gradients);
      read_tiles<FromOutputs>(x, block, tiles);
      Prefetcher coming_x{x, block + 1, 0}, coming_dy{dy, block + 1, 1}, coming_dx{dx, block, 0};
      for (Index term = 0; term < kTerms; ++term) {
        coming_x.advance(), coming_dx.advance();
        multiply<true>(gradients, tiles, sums, term);
        coming_dy.advance();
        // This term of `x` has been used, so its place can take the same term of `dx`.
        if (dx_values) multiply<false>(gradients, weights, tiles, term);
      }
      if (dx_values) write_tiles(tiles, nullptr, block, dx);
      // Counting back from the end makes the last block end a sum.
      if ((end - 1 - block) % kBlocksPerSum) continue;
      each_filter(own, sums, [&](Index group, Index row, const Square taps) {
        auto add = [&](int y, int x, Vector value) { taps.at(y, x, group) += value; };
        transform<ToFilters>(sums.reader(group, row), add);
      });
      std::memset(sums.vectors, 0, sums.bytes);
    }
  });
}
