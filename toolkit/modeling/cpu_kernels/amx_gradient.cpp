// The filter gradient of a 3×3 convolution of stride 1 and padding 1 in bfloat16, on Intel's AMX.
// torch's forward pass and input gradient use AMX well, but its filter gradient takes twice as
// long.
//
// For each of the nine taps, the gradient is the sum over pixels of dy[pixel] ⊗ x[pixel + tap]. AMX
// multiplies pairs of numbers, so each pixel is paired with the same pixel of the next image. The
// pairs of images are laid end to end, with a zero after each row and a row of zeros after each
// image. A tap is then a fixed offset along that line of "positions", even at the borders.

#ifdef __AMX_BF16__

#include <immintrin.h>

#include <algorithm>
#include <vector>

#include "common.h"

namespace {

constexpr Index kSide = 16;        // An AMX register holds 16 rows of 16 pairs.
constexpr Index kPositions = 512;  // Positions in a block.

// The pairs of 16 channels at one position, or of one channel at 16 positions.
struct alignas(64) Row {
  __m512i pairs;
};

struct Images {
  const BFloat16* values;
  Index count, height, width, channels;

  Index positions() const { return (count + 1) / 2 * (height + 1) * (width + 1); }

  // Copies `length` positions from `first` on to `rows`, as [group of 16 channels][position].
  void gather(Index first, Index length, Row* __restrict rows) const {
    const Index image_size = height * width * channels, period = (height + 1) * (width + 1);
    const Index shifted = first + 2 * period;  // `first` is negative in the margin of block 0.
    Index image = shifted / period * 2 - 4, y = shifted % period / (width + 1);
    Index x = shifted % (width + 1);
    for (Index row = 0, run; row < length; row += run) {
      // A run is the rest of an image's row with the zero after it, or as much of that as fits.
      run = std::min(width + 1 - x, length - row);
      const bool inside = image >= 0 && image < count && y < height;
      const Index pixels = inside ? std::min(run, width - x) : 0;
      const bool paired = image + 1 < count;
      for (Index group = 0; group < channels / kSide; ++group) {
        const BFloat16* pixel =
            values + image * image_size + (y * width + x) * channels + group * kSide;
        Row* to = rows + group * length + row;
        for (Index at = 0; at < pixels; ++at, pixel += channels)
          to[at].pairs = widen(pixel) |
                         (paired ? _mm512_slli_epi32(widen(pixel + image_size), 16) : __m512i{});
        for (Index at = pixels; at < run; ++at) to[at].pairs = __m512i{};
      }
      x = 0;
      if (++y > height) y = 0, image += 2;
    }
  }

  static __m512i widen(const BFloat16* channels) {
    __builtin_prefetch(channels + 1024, 0, 2);
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)channels));
  }
};

// Transposes 16 rows of pairs. Interleaving the upper half with the lower four times does that.
void transpose(Row* rows) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512i stages[5][kSide];
  UNROLLED for (int i = 0; i < kSide; ++i) stages[0][i] = rows[i].pairs;
  UNROLLED for (int stage = 0; stage < 4; ++stage)
    UNROLLED for (int i = 0; i < kSide; ++i)
      stages[stage + 1][i] = _mm512_permutex2var_epi32(stages[stage][i / 2], i % 2 ? high : low,
                                                       stages[stage][i / 2 + 8]);
  UNROLLED for (int i = 0; i < kSide; ++i) rows[i].pairs = stages[4][i];
}

// The compiler does not know that AMX instructions read memory, and could move stores past them.
inline void finish_stores() { asm volatile("" ::: "memory"); }

void configure_registers() {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } static const settings;
  _tile_loadconfig(&settings);
}

// Adds a block's terms to the 16×16 sums of three taps that lie side by side.
void add_three_taps(const Row* dy, const Row* x, float* sums) {
  constexpr Index kSum = kSide * kSide;
  _tile_loadd(0, sums, 64);
  _tile_loadd(1, sums + kSum, 64);
  _tile_loadd(2, sums + 2 * kSum, 64);
  // AMX does not rename registers, so loads alternate between registers to overlap the products.
  for (Index at = 0; at < kPositions; at += 2 * kSide) {
    _tile_loadd(3, dy + at, 64);
    _tile_loadd(5, x + at, 64);
    _tile_dpbf16ps(0, 3, 5);
    _tile_loadd(6, x + at + 1, 64);
    _tile_dpbf16ps(1, 3, 6);
    _tile_loadd(7, x + at + 2, 64);
    _tile_dpbf16ps(2, 3, 7);
    _tile_loadd(4, dy + at + kSide, 64);
    _tile_loadd(5, x + at + kSide, 64);
    _tile_dpbf16ps(0, 4, 5);
    _tile_loadd(6, x + at + kSide + 1, 64);
    _tile_dpbf16ps(1, 4, 6);
    _tile_loadd(7, x + at + kSide + 2, 64);
    _tile_dpbf16ps(2, 4, 7);
  }
  _tile_stored(0, sums, 64);
  _tile_stored(1, sums + kSum, 64);
  _tile_stored(2, sums + 2 * kSum, 64);
}

}  // namespace

// Both channel counts are multiples of 16. Each thread adds its part of the gradient to its own
// zeros in `dfilters`, which are laid out as [input group][output group][3][3][output][input].
extern "C" void amx_filter_gradient(Index threads, Index count, Index height, Index width,
                                    Index inputs, Index outputs, BFloat16* x_values,
                                    BFloat16* dy_values, float* dfilters) {
  const Images x{x_values, count, height, width, inputs};
  const Images dy{dy_values, count, height, width, outputs};
  const Index margin = width + 2, length = kPositions + 2 * margin;
  const Index blocks = (x.positions() + kPositions - 1) / kPositions;
  in_parallel(blocks, threads, [&](Index thread, Index begin, Index end) {
    std::vector<Row> x_rows(inputs / kSide * length), dy_rows(outputs / kSide * kPositions);
    configure_registers();
    for (Index block = begin; block < end; ++block) {
      x.gather(block * kPositions - margin, length, x_rows.data());
      dy.gather(block * kPositions, kPositions, dy_rows.data());
      for (size_t row = 0; row < dy_rows.size(); row += kSide) transpose(&dy_rows[row]);
      finish_stores();
      float* sums = dfilters + thread * 9 * inputs * outputs;
      for (Index input = 0; input < inputs / kSide; ++input)
        for (Index output = 0; output < outputs / kSide; ++output)
          for (Index y = 0; y < 3; ++y, sums += 3 * kSide * kSide)
            add_three_taps(&dy_rows[output * kPositions], &x_rows[input * length + y * (width + 1)],
                           sums);
      finish_stores();
    }
    _tile_release();
  });
}

#endif
