// The transforms of Winograd's F(4×4, 3×3), as described by Lavin and Gray (2016), "Fast Algorithms
// for Convolutional Neural Networks".
//
// A tile is 4×4 outputs, which depend on 6×6 inputs. Once inputs and filters are transformed, a
// tile takes 36 multiplications for each pair of channels, where the direct method takes 144.
#pragma once

#include "common.h"

namespace {

constexpr int kOutputs = 4, kInputs = 6, kTaps = 3, kTerms = kInputs * kInputs;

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
// value)`. Columns for which `has_column(x)` is false are zeros, and are not read.
template <class Transform, class Read, class Write, class HasColumn>
INLINE void transform(Read read, Write write, HasColumn has_column) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  Vector columns[kFrom][kTo], line[kFrom], row[kTo];
  UNROLLED for (int x = 0; x < kFrom; ++x) {
    if (has_column(x)) {
      UNROLLED for (int y = 0; y < kFrom; ++y) line[y] = read(y, x);
      Transform::apply(line, columns[x]);
    } else {
      UNROLLED for (int y = 0; y < kTo; ++y) columns[x][y] = Vector{};
    }
  }
  UNROLLED for (int y = 0; y < kTo; ++y) {
    UNROLLED for (int x = 0; x < kFrom; ++x) line[x] = columns[x][y];
    Transform::apply(line, row);
    UNROLLED for (int x = 0; x < kTo; ++x) write(y, x, row[x]);
  }
}

template <class Transform, class Read, class Write>
INLINE void transform(Read read, Write write) {
  transform<Transform>(read, write, [](int) { return true; });
}

}  // namespace
