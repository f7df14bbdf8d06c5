// The tile transforms of Winograd's convolution F(4x4, 3x3). ops/winograd_conv.py has the rest.
//
// For each tile X of a channels-last map, gather_tiles computes the 6x6 coefficients M X M^T, and
// scatter_tiles is its adjoint. Tiles start 4 pixels apart. With input tiles of 6x6 pixels, which
// include the padding, M is the paper's B^T. With output tiles of 4x4 pixels, M is its A.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>

#include "../arguments.h"
#include "simd.h"

namespace mp_polarmask {
namespace {

constexpr int kStride = 4;
constexpr int kInputSize = 6;
constexpr int kVectorSize = 8;
using Vector = float __attribute__((vector_size(4 * kVectorSize), aligned(4), may_alias));

constexpr float kInputMatrix[kInputSize][kInputSize] = {
    {4, 0, -5, 0, 1, 0},
    {0, -4, -4, 1, 1, 0},
    {0, 4, -4, -1, 1, 0},
    {0, -2, -1, 2, 1, 0},
    {0, 2, -1, -2, 1, 0},
    {0, 4, 0, -5, 0, 1}};
constexpr float kOutputMatrix[kInputSize][kInputSize] = {
    {1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}};

struct TileGrid {
  // `shape` is that of the maps: (B, H, W, C).
  TileGrid(at::IntArrayRef shape, int64_t tile_size) {
    TORCH_CHECK_VALUE(
        shape.size() == 4 && shape[3] % kVectorSize == 0,
        "maps must have shape [B, H, W, C] with C a multiple of ", kVectorSize, ", got ", shape);
    TORCH_CHECK_VALUE(
        tile_size == kStride || tile_size == kInputSize,
        "tile_size must be 4 or 6, got ", tile_size);
    height = shape[1];
    width = shape[2];
    channel_count = shape[3];
    row_count = (height + kStride - 1) / kStride;
    column_count = (width + kStride - 1) / kStride;
    tile_count = shape[0] * row_count * column_count;
  }

  int64_t height, width, channel_count, row_count, column_count, tile_count;
};

// Multiplies `input` by M, or by M^T in the adjoint, and transposes the product. The loops are
// unrolled, so that the factors 0 and 1 cost nothing.
template <int kSize, bool kIsAdjoint, int kRows, int kColumns, int kOutputs>
[[gnu::always_inline]] inline void apply_matrix(
    const Vector (&input)[kRows][kColumns], Vector (&output)[kColumns][kOutputs]) {
  constexpr auto& matrix = kSize == kInputSize ? kInputMatrix : kOutputMatrix;
  for (int column = 0; column < kColumns; ++column) {
#pragma GCC unroll 6
    for (int index = 0; index < kOutputs; ++index) {
      Vector sum = -Vector{}; // Unlike 0, -0 is an identity that the compiler can remove.
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        if (const float factor = kIsAdjoint ? matrix[row][index] : matrix[index][row]) {
          sum += factor * input[row][column];
        }
      }
      output[column][index] = sum;
    }
  }
}

// Writes one image's coefficients or, in the adjoint, adds them to its map.
template <int kSize, bool kIsAdjoint>
SIMD_TARGET_CLONES void transform_image(
    const TileGrid& grid, int64_t image, Vector* maps, Vector* coefficients) {
  constexpr int kMargin = (kSize - kStride) / 2;
  const int64_t vector_count = grid.channel_count / kVectorSize; // per pixel
  const int64_t image_size = grid.height * grid.width * vector_count;
  const int64_t plane_size = grid.tile_count * vector_count;
  const int64_t tiles_per_image = grid.row_count * grid.column_count;
  Vector* map = maps + image * image_size;
  if (kIsAdjoint) {
    std::fill_n(reinterpret_cast<float*>(map), image_size * kVectorSize, 0.f);
  }
  for (int64_t tile = 0; tile < tiles_per_image; ++tile) {
    const int64_t top = tile / grid.column_count * kStride - kMargin;
    const int64_t left = tile % grid.column_count * kStride - kMargin;
    Vector* pixels[kSize][kSize]; // null in the padding
    for (int k = 0; k < kSize * kSize; ++k) {
      const int64_t y = top + k / kSize, x = left + k % kSize;
      const bool is_inside = y >= 0 && y < grid.height && x >= 0 && x < grid.width;
      pixels[k / kSize][k % kSize] =
          is_inside ? map + (y * grid.width + x) * vector_count : nullptr;
    }
    Vector* tile_coefficients = coefficients + (image * tiles_per_image + tile) * vector_count;
    for (int64_t c = 0; c < vector_count; ++c) {
      Vector spatial[kSize][kSize], spectral[kInputSize][kInputSize];
      if constexpr (kIsAdjoint) {
        Vector half[kInputSize][kSize];
        for (int k = 0; k < kInputSize * kInputSize; ++k) {
          spectral[k / kInputSize][k % kInputSize] = tile_coefficients[k * plane_size + c];
        }
        apply_matrix<kSize, true>(spectral, half);
        apply_matrix<kSize, true>(half, spatial);
        for (int y = 0; y < kSize; ++y) {
          for (int x = 0; x < kSize; ++x) {
            if (pixels[y][x]) {
              pixels[y][x][c] += spatial[y][x];
            }
          }
        }
      } else {
        Vector half[kSize][kInputSize];
        for (int y = 0; y < kSize; ++y) {
          for (int x = 0; x < kSize; ++x) {
            spatial[y][x] = pixels[y][x] ? pixels[y][x][c] : Vector{};
          }
        }
        apply_matrix<kSize, false>(spatial, half);
        apply_matrix<kSize, false>(half, spectral);
        for (int k = 0; k < kInputSize * kInputSize; ++k) {
          tile_coefficients[k * plane_size + c] = spectral[k / kInputSize][k % kInputSize];
        }
      }
    }
  }
}

// Input tiles overlap, so each image has one thread. The sums are then deterministic.
template <bool kIsAdjoint>
void transform_batch(
    const TileGrid& grid, int64_t tile_size, const at::Tensor& maps, const at::Tensor& tiles) {
  const auto transform = tile_size == kInputSize ? transform_image<kInputSize, kIsAdjoint>
                                                 : transform_image<kStride, kIsAdjoint>;
  at::parallel_for(0, maps.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      transform(
          grid, image, static_cast<Vector*>(maps.data_ptr()),
          static_cast<Vector*>(tiles.data_ptr()));
    }
  });
}

at::Tensor gather_tiles(const at::Tensor& input_maps, int64_t tile_size) {
  const TileGrid grid(input_maps.sizes(), tile_size);
  const at::Tensor maps =
      validate_tensor(input_maps, "maps", input_maps.sizes(), at::kFloat, input_maps);
  at::Tensor tiles =
      at::empty({kInputSize * kInputSize, grid.tile_count, grid.channel_count}, at::kFloat);
  transform_batch<false>(grid, tile_size, maps, tiles);
  return tiles;
}

at::Tensor scatter_tiles(const at::Tensor& input_tiles, int64_t tile_size, at::IntArrayRef shape) {
  const TileGrid grid(shape, tile_size);
  const at::Tensor tiles = validate_tensor(
      input_tiles, "tiles", {kInputSize * kInputSize, grid.tile_count, grid.channel_count},
      at::kFloat, input_tiles);
  at::Tensor maps = at::empty(shape, at::kFloat);
  transform_batch<true>(grid, tile_size, maps, tiles);
  return maps;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CPU, m) {
  m.impl("gather_tiles", &gather_tiles);
  m.impl("scatter_tiles", &scatter_tiles);
}

} // namespace mp_polarmask
