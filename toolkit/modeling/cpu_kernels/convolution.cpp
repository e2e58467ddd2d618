// 3×3 convolutions of stride 1 and padding 1 in float32, by Winograd's F(4×4, 3×3) as described by
// Lavin and Gray (2016), "Fast Algorithms for Convolutional Neural Networks".
//
// A tile is 4×4 outputs, which depend on 6×6 inputs. Once inputs and filters are transformed, a
// tile takes 36 multiplications for each pair of channels, where the direct method takes 144. Each
// of the 36 "terms" is then a matrix product of its own, over a block of tiles that fits in the
// cache.

#include <memory>

#include "common.h"

namespace {

constexpr int kOutputs = 4, kInputs = 6, kTaps = 3, kTerms = kInputs * kInputs;
constexpr Index kTiles = 16;  // Tiles in a block.

// The method evaluates polynomials at 0, ±a, ±b and infinity. The usual a = 1 and b = 2 round
// several times worse than these values, whose powers float32 also holds exactly.
constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
constexpr float kAt0 = 1 / (a2 * b2), kAtA = 0.5f / (a2 * (a2 - b2)),
                kAtB = 0.5f / (b2 * (b2 - a2));

// The five transforms along one axis. In the paper's notation they are Bᵀ, G, Aᵀ, A and Gᵀ.

struct FromInputs {
  static constexpr int kFrom = kInputs, kTo = kInputs;
  static INLINE void apply(const Vector* d, Vector* t) {
    Vector even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1];
    Vector even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
    t[0] = d[4] - (a2 + b2) * d[2] + a2 * b2 * d[0],
    t[5] = d[5] - (a2 + b2) * d[3] + a2 * b2 * d[1];
    t[1] = even_a + a * odd_a, t[2] = even_a - a * odd_a;
    t[3] = even_b + b * odd_b, t[4] = even_b - b * odd_b;
  }
};

struct FromFilters {
  static constexpr int kFrom = kTaps, kTo = kInputs;
  static INLINE void apply(const Vector* w, Vector* t) {
    Vector even_a = w[0] + a2 * w[2], even_b = w[0] + b2 * w[2];
    t[0] = kAt0 * w[0], t[5] = w[2];
    t[1] = kAtA * (even_a + a * w[1]), t[2] = kAtA * (even_a - a * w[1]);
    t[3] = kAtB * (even_b + b * w[1]), t[4] = kAtB * (even_b - b * w[1]);
  }
};

struct ToOutputs {
  static constexpr int kFrom = kInputs, kTo = kOutputs;
  static INLINE void apply(const Vector* t, Vector* y) {
    Vector even_a = t[1] + t[2], odd_a = t[1] - t[2], even_b = t[3] + t[4], odd_b = t[3] - t[4];
    y[0] = t[0] + even_a + even_b, y[1] = a * odd_a + b * odd_b;
    y[2] = a2 * even_a + b2 * even_b, y[3] = t[5] + a * a2 * odd_a + b * b2 * odd_b;
  }
};

struct FromOutputs {
  static constexpr int kFrom = kOutputs, kTo = kInputs;
  static INLINE void apply(const Vector* y, Vector* t) {
    Vector even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3];
    Vector even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
    t[0] = y[0], t[5] = y[3];
    t[1] = even_a + a * odd_a, t[2] = even_a - a * odd_a;
    t[3] = even_b + b * odd_b, t[4] = even_b - b * odd_b;
  }
};

struct ToFilters {
  static constexpr int kFrom = kInputs, kTo = kTaps;
  static INLINE void apply(const Vector* t, Vector* w) {
    Vector even_a = kAtA * (t[1] + t[2]), even_b = kAtB * (t[3] + t[4]);
    w[0] = kAt0 * t[0] + even_a + even_b, w[2] = t[5] + a2 * even_a + b2 * even_b;
    w[1] = a * kAtA * (t[1] - t[2]) + b * kAtB * (t[3] - t[4]);
  }
};

// Transforms a square along both axes. It is given by `read(y, x)`, and goes to `write(y, x,
// value)`.
template <class Transform, class Read, class Write>
INLINE void transform(Read read, Write write) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  Vector rows[kFrom][kTo], line[kFrom], column[kTo];
  UNROLLED for (int y = 0; y < kFrom; ++y) {
    UNROLLED for (int x = 0; x < kFrom; ++x) line[x] = read(y, x);
    Transform::apply(line, rows[y]);
  }
  UNROLLED for (int x = 0; x < kTo; ++x) {
    UNROLLED for (int y = 0; y < kFrom; ++y) line[y] = rows[y][x];
    Transform::apply(line, column);
    UNROLLED for (int y = 0; y < kTo; ++y) write(y, x, column[y]);
  }
}

// One matrix for each term. A matrix is stored as [group of columns][row], and starts as zeros.
struct Matrices {
  Index rows, groups;
  Index stride = rows * groups + 1;  // The spare vector keeps the terms in different cache sets.
  std::unique_ptr<char[]> memory{new char[(kTerms * stride + 1) * sizeof(Vector)]()};
  Vector* vectors = (Vector*)((uintptr_t(memory.get()) / sizeof(Vector) + 1) * sizeof(Vector));

  Vector* at(Index term, Index group, Index row) const {
    return vectors + term * stride + group * rows + row;
  }
  auto reader(Index group, Index row) const {
    return [first = at(0, group, row), step = stride](int y, int x) {
      return first[(x * kInputs + y) * step];
    };
  }
  auto writer(Index group, Index row) const {
    return [first = at(0, group, row), step = stride](int y, int x, Vector value) {
      first[(x * kInputs + y) * step] = value;
    };
  }
};

// A square of pixels, of which only the rows and columns in these ranges are inside the image.
struct Square {
  Vector* corner;
  Index row_step, pixel_step, top, bottom, left, right;

  bool has(int y, int x) const { return y >= top && y < bottom && x >= left && x < right; }
  Vector& at(int y, int x, Index group) const {
    return corner[y * row_step + x * pixel_step + group];
  }
};

struct Images {
  Vector* values;
  Index count, height, width, groups;
  Index down = (height + kOutputs - 1) / kOutputs, across = (width + kOutputs - 1) / kOutputs;
  Index blocks = (count * down * across + kTiles - 1) / kTiles;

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

template <class Transform>
void read_tiles(const Images& images, Index block, const Matrices& terms) {
  constexpr int kSide = Transform::kFrom;
  images.each_tile(block, (kSide - kOutputs) / 2, [&](Index row, const Square square) {
    const bool whole = square.has(0, 0) && square.has(kSide - 1, kSide - 1);
    for (Index group = 0; group < images.groups; ++group) {
      auto inside = [&](int y, int x) { return square.at(y, x, group); };
      auto padded = [&](int y, int x) { return square.has(y, x) ? inside(y, x) : Vector{}; };
      if (whole) transform<Transform>(inside, terms.writer(group, row));
      else transform<Transform>(padded, terms.writer(group, row));
    }
  });
}

void write_tiles(const Matrices& terms, const Vector* bias, Index block, const Images& images) {
  images.each_tile(block, 0, [&](Index row, const Square square) {
    for (Index group = 0; group < images.groups; ++group) {
      const Vector added = bias ? bias[group] : Vector{};
      transform<ToOutputs>(terms.reader(group, row), [&](int y, int x, Vector value) {
        if (y < square.bottom && x < square.right) square.at(y, x, group) = value + added;
      });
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

// out = left × right for one term, or out += leftᵀ × right if `kTransposed`. The rows of `left` are
// tiles. The sums for `kWidth` groups of columns fill half of the vector registers.
template <bool kTransposed, Index kWidth>
void multiply_by(const Matrices& left, const Matrices& right, const Matrices& out, Index term) {
  constexpr Index kRows = kLanes / kWidth, kRowStep = kTransposed ? 1 : kLanes;
  const Index depth = right.rows;
  for (Index group = 0; group < out.groups; group += kWidth)
    for (Index first = 0; first < out.rows; first += kRows) {
      Vector sums[kRows][kWidth] = {};
      const Vector* vectors = right.at(term, group, 0);
      for (Index start = 0; start < depth; start += kLanes) {
        const float* numbers = kTransposed
                                   ? (float*)left.at(term, first / kLanes, start) + first % kLanes
                                   : (float*)left.at(term, start / kLanes, first);
#pragma GCC unroll 2
        for (Index step = 0; step < kLanes; ++step, ++vectors, numbers += kTransposed ? kLanes : 1)
          UNROLLED for (Index row = 0; row < kRows; ++row)
            UNROLLED for (Index column = 0; column < kWidth; ++column)
              sums[row][column] += numbers[row * kRowStep] * vectors[column * depth];
      }
      UNROLLED for (Index column = 0; column < kWidth; ++column) {
        Vector* to = out.at(term, group + column, first);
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
  const Matrices weights{inputs, y.groups};
  each_filter(filters, weights, [&](Index group, Index row, const Square taps) {
    auto read = [&](int y, int x) { return taps.at(y, x, group); };
    transform<FromFilters>(read, weights.writer(group, row));
  });
  in_parallel(x.blocks, threads, [&](Index, Index begin, Index end) {
    const Matrices tiles{kTiles, x.groups}, products{kTiles, y.groups};
    for (Index block = begin; block < end; ++block) {
      read_tiles<FromInputs>(x, block, tiles);
      for (Index term = 0; term < kTerms; ++term) multiply<false>(tiles, weights, products, term);
      write_tiles(products, bias, block, y);
    }
  });
}

// Each thread adds its part of the gradient to its own filters in `dfilters`, which start as zeros.
extern "C" void filter_gradient(Index threads, Index count, Index height, Index width, Index inputs,
                                Index outputs, Vector* x_values, Vector* dy_values,
                                Vector* dfilters) {
  constexpr Index kBlocksPerSum = 32;  // Short sums round less than one long sum would.
  const Images x{x_values, count, height, width, inputs / kLanes};
  const Images dy{dy_values, count, height, width, outputs / kLanes};
  in_parallel(x.blocks, threads, [&](Index thread, Index begin, Index end) {
    const Matrices tiles{kTiles, x.groups}, gradients{kTiles, dy.groups}, sums{inputs, dy.groups};
    Vector* own = dfilters + thread * kTaps * kTaps * inputs * dy.groups;
    for (Index block = begin; block < end; ++block) {
      read_tiles<FromInputs>(x, block, tiles);
      read_tiles<FromOutputs>(dy, block, gradients);
      for (Index term = 0; term < kTerms; ++term) multiply<true>(tiles, gradients, sums, term);
      // Counting back from the end makes the last block end a sum.
      if ((end - 1 - block) % kBlocksPerSum) continue;
      each_filter(own, sums, [&](Index group, Index row, const Square taps) {
        auto add = [&](int y, int x, Vector value) { taps.at(y, x, group) += value; };
        transform<ToFilters>(sums.reader(group, row), add);
      });
      std::memset(sums.vectors, 0, kTerms * sums.stride * sizeof(Vector));
    }
  });
}
