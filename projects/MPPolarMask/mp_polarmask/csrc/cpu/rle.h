// COCO's run-length encoding: column-major run lengths, starting with a run of background. The
// compressed string holds the difference from the run two before, with five bits per character.
#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <string_view>

#include "spans.h"

namespace mp_polarmask {

inline std::string encode_runs(const std::vector<int64_t>& runs) {
  std::string counts;
  for (size_t i = 0; i < runs.size(); ++i) {
    int64_t value = runs[i] - (i > 2 ? runs[i - 2] : 0);
    for (bool has_more_bits = true; has_more_bits;) {
      const int bits = value & 31;
      value >>= 5;
      has_more_bits = value != (bits & 16 ? -1 : 0);
      counts.push_back(static_cast<char>('0' + bits + (has_more_bits ? 32 : 0)));
    }
  }
  return counts;
}

inline std::vector<int64_t> decode_runs(std::string_view counts, int64_t pixel_count) {
  std::vector<int64_t> runs;
  int64_t value = 0;
  int64_t total_length = 0;
  int shift = 0;
  for (const char character : counts) {
    const int bits = character - '0';
    TORCH_CHECK_VALUE(
        bits >= 0 && bits < 64 && shift < 50,
        "the RLE counts have an invalid encoding in run ", runs.size());
    value |= static_cast<int64_t>(bits & 31) << shift;
    shift += 5;
    if (!(bits & 32)) {
      value -= bits & 16 ? int64_t{1} << shift : 0;
      value += runs.size() > 2 ? runs[runs.size() - 2] : 0;
      total_length += value;
      TORCH_CHECK_VALUE(value >= 0, "the RLE counts have a negative run length, ", value);
      TORCH_CHECK_VALUE(
          total_length <= pixel_count, "the RLE counts exceed the mask's ", pixel_count, " pixels");
      runs.push_back(value);
      value = shift = 0;
    }
  }
  TORCH_CHECK_VALUE(shift == 0, "the RLE counts are truncated in run ", runs.size());
  TORCH_CHECK_VALUE(
      total_length == pixel_count,
      "the RLE counts cover ", total_length, " of the mask's ", pixel_count, " pixels");
  return runs;
}

// A column has a transition wherever a row differs from the row above, so the cost is proportional
// to the contour's length and not to the area.
inline std::vector<int64_t> convert_spans_to_runs(
    const SpanRasterizer& spans, int height, int width) {
  struct RowDifference {
    int row, begin, end;
  };
  std::vector<RowDifference> differences;
  std::vector<int64_t> column_ends(width + 2, 0);
  for (int y = spans.first_row; y <= spans.end_row; ++y) {
    for_each_difference(spans.get_row(y - 1), spans.get_row(y), [&](int begin, int end, bool) {
      differences.push_back({y, begin, end});
      ++column_ends[begin + 1];
      --column_ends[end + 1];
    });
  }
  std::partial_sum(column_ends.begin(), column_ends.end(), column_ends.begin()); // counts
  std::partial_sum(column_ends.begin(), column_ends.end(), column_ends.begin()); // offsets
  std::vector<int64_t> transitions(column_ends.back()); // column-major pixel indices
  for (const RowDifference& difference : differences) {
    for (int64_t x = difference.begin; x < difference.end; ++x) {
      transitions[column_ends[x]++] = x * height + difference.row;
    }
  }

  std::vector<int64_t> runs;
  int64_t total_length = 0;
  for (size_t i = 0; i < transitions.size(); ++i) {
    if (i + 1 < transitions.size() && transitions[i + 1] == transitions[i]) {
      ++i; // The run continues at the top of the next column.
    } else {
      runs.push_back(transitions[i] - total_length);
      total_length = transitions[i];
    }
  }
  const int64_t remaining_length = static_cast<int64_t>(height) * width - total_length;
  if (remaining_length > 0 || runs.empty()) {
    runs.push_back(remaining_length);
  }
  return runs;
}

// Returns the pixel edges around the foreground as x0, y0, x1, y1, oriented so that the signed area
// is positive in image coordinates.
inline std::vector<float> convert_runs_to_edges(const std::vector<int64_t>& runs, int height) {
  std::vector<float> edges;
  const auto add_edge = [&](int64_t x0, int y0, int64_t x1, int y1) {
    edges.insert(edges.end(), {float(x0), float(y0), float(x1), float(y1)});
  };
  std::vector<int> previous_column, column; // transitions
  int64_t x = 0;
  const auto finish_column = [&] {
    for_each_difference(previous_column, column, [&](int top, int bottom, bool is_left_boundary) {
      is_left_boundary ? add_edge(x, bottom, x, top) : add_edge(x, top, x, bottom);
    });
    for (size_t i = 0; i < column.size(); i += 2) {
      add_edge(x, column[i], x + 1, column[i]);
      add_edge(x + 1, column[i + 1], x, column[i + 1]);
    }
    previous_column.swap(column);
    column.clear();
    ++x;
  };

  int64_t position = 0;
  for (size_t i = 0; i + 1 < runs.size(); i += 2) {
    position += runs[i];
    for (const int64_t end = position + runs[i + 1]; position < end;) {
      while (x < position / height) {
        finish_column();
      }
      const int top = position - x * height;
      const int bottom = std::min<int64_t>(end - x * height, height);
      if (!column.empty() && column.back() == top) {
        column.back() = bottom;
      } else {
        column.insert(column.end(), {top, bottom});
      }
      position += bottom - top;
    }
  }
  finish_column();
  finish_column(); // An empty column adds the right boundary of the last one.
  return edges;
}

} // namespace mp_polarmask
