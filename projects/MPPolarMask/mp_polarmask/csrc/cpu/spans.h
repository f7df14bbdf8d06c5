// A scanline rasterizer whose output is the spans of foreground pixels in each row. Masks, boxes
// and RLE are all derived from the spans, so they always agree.
#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>
#include <vector>

#include "../geometry/scanline.h"

namespace mp_polarmask {

// Increasing positions at which a line of pixels changes to foreground, to background, and so on.
using Transitions = c10::ArrayRef<int>;
using Box = std::array<int, 4>; // XYXY

// Calls callback(begin, end, is_set_in_second) for each interval in which two lines differ.
template <typename Callback>
void for_each_difference(Transitions first, Transitions second, Callback callback) {
  size_t i = 0, j = 0;
  int begin = 0;
  while (i < first.size() || j < second.size()) {
    const int end = std::min(
        i < first.size() ? first[i] : INT_MAX, j < second.size() ? second[j] : INT_MAX);
    if (i % 2 != j % 2) {
      callback(begin, end, j % 2 == 1);
    }
    i += i < first.size() && first[i] == end;
    j += j < second.size() && second[j] == end;
    begin = end;
  }
}

// Holds the spans of one instance. A thread reuses one rasterizer, and so its buffers.
class SpanRasterizer {
 public:
  int first_row = 0, end_row = 0;

  Transitions get_row(int y) const {
    if (y < first_row || y >= end_row) {
      return {};
    }
    const size_t begin = row_offsets_[y - first_row];
    return {transitions_.data() + begin, row_offsets_[y - first_row + 1] - begin};
  }

  // Calls callback(row, begin, end) for each span, from top to bottom.
  template <typename Callback>
  void for_each_span(Callback callback) const {
    for (int y = first_row; y < end_row; ++y) {
      const Transitions transitions = get_row(y);
      for (size_t i = 0; i < transitions.size(); i += 2) {
        callback(y, transitions[i], transitions[i + 1]);
      }
    }
  }

  // Replaces the spans with those of `instance`.
  template <typename Source>
  void compute_spans(
      const Source& source,
      int64_t instance,
      int height,
      int width,
      const RoiMaskLogits& mask_logits) {
    transitions_.clear();
    row_offsets_.assign(1, 0);
    if (!collect_edges(source, instance, height)) {
      first_row = end_row = 0;
      return;
    }
    sort_crossings_by_row(width);
    windings_.resize(source.part_count);
    Crossing* begin = crossings_.data();
    for (int y = first_row; y < end_row; ++y) {
      Crossing* end = crossings_.data() + bucket_ends_[y - first_row];
      append_row(begin, end);
      if (mask_logits.is_enabled()) {
        filter_last_row(mask_logits.get_row(instance, y));
      }
      row_offsets_.push_back(transitions_.size());
      begin = end;
    }
  }

  // Returns the bounding box of the instance's spans, or zeros if it has none. Only a row with a
  // crossing outside the current box can extend it, so few rows are scanned.
  template <typename Source>
  Box compute_box(
      const Source& source,
      int64_t instance,
      int height,
      int width,
      const RoiMaskLogits& mask_logits) {
    if (!collect_edges(source, instance, height)) {
      return {};
    }
    windings_.resize(source.part_count);
    row_offsets_.assign(1, 0);
    is_row_scanned_.assign(end_row - first_row, false);
    Box box{width, height, 0, 0};
    auto& [left, top, right, bottom] = box;
    const auto extend_box = [&](int y) {
      if (!is_row_scanned_[y - first_row] && scan_row(y, instance, width, mask_logits)) {
        box = {
            std::min(box[0], transitions_.front()), std::min(box[1], y),
            std::max(box[2], transitions_.back()), std::max(box[3], y + 1)};
      }
      is_row_scanned_[y - first_row] = true;
    };
    for (int y = first_row; y < end_row && right == 0; ++y) {
      extend_box(y);
    }
    for (int y = end_row - 1; y >= bottom && y >= first_row; --y) {
      extend_box(y);
    }
    // An edge's column is monotonic in the row, so the crossings outside the box are at its ends.
    endpoints_.clear();
    for (const auto& [edge, part] : edges_) {
      const int last_row = edge.end_row - 1;
      endpoints_.push_back({edge.find_column(edge.first_row, width), edge.first_row, 1, &edge});
      endpoints_.push_back({edge.find_column(last_row, width), last_row, -1, &edge});
    }
    const auto [leftmost, rightmost] =
        std::minmax_element(endpoints_.begin(), endpoints_.end(), compare_columns);
    extend_box(leftmost->row);
    extend_box(rightmost->row);
    for (auto [column, y, row_step, edge] : endpoints_) {
      while (column < left || column > right) {
        extend_box(y);
        y += row_step;
        if (y < edge->first_row || y >= edge->end_row) {
          break;
        }
        column = edge->find_column(y, width);
      }
    }
    return right > 0 ? box : Box{};
  }

 private:
  struct PartEdge {
    ScanEdge edge;
    int part;
  };
  struct Crossing {
    int column, part, winding;
  };
  struct Endpoint {
    int column, row;
    int row_step; // towards the edge's other endpoint
    const ScanEdge* edge;
  };
  static constexpr auto compare_columns = [](const auto& a, const auto& b) {
    return a.column < b.column;
  };

  // Replaces `transitions_` with those of row `y`. Returns whether it has any.
  bool scan_row(int y, int64_t instance, int width, const RoiMaskLogits& mask_logits) {
    transitions_.clear();
    crossings_.clear();
    for (const auto& [edge, part] : edges_) {
      if (edge.first_row <= y && y < edge.end_row) {
        crossings_.push_back({edge.find_column(y, width), part, edge.winding});
      }
    }
    append_row(crossings_.data(), crossings_.data() + crossings_.size());
    if (mask_logits.is_enabled()) {
      filter_last_row(mask_logits.get_row(instance, y));
    }
    return !transitions_.empty();
  }

  // Stores the edges that cross a row. Returns false if there are none, or if any is not finite.
  template <typename Source>
  bool collect_edges(const Source& source, int64_t instance, int height) {
    edges_.clear();
    first_row = height;
    end_row = 0;
    for (int part = 0; part < source.part_count; ++part) {
      for (int64_t index = 0; index < source.count_edges(instance); ++index) {
        const Edge endpoints = source.get_edge(instance, part, index);
        if (!endpoints.is_finite()) {
          return false;
        }
        const ScanEdge edge(endpoints, height);
        if (edge.first_row < edge.end_row) {
          edges_.push_back({edge, part});
          first_row = std::min(first_row, edge.first_row);
          end_row = std::max(end_row, edge.end_row);
        }
      }
    }
    return !edges_.empty();
  }

  // Computes all crossings, ordered by row with a counting sort.
  void sort_crossings_by_row(int width) {
    bucket_ends_.assign(end_row - first_row + 2, 0);
    for (const auto& [edge, part] : edges_) {
      ++bucket_ends_[edge.first_row - first_row + 1];
      --bucket_ends_[edge.end_row - first_row + 1];
    }
    std::partial_sum(bucket_ends_.begin(), bucket_ends_.end(), bucket_ends_.begin()); // counts
    std::partial_sum(bucket_ends_.begin(), bucket_ends_.end(), bucket_ends_.begin()); // offsets
    crossings_.resize(bucket_ends_.back());
    for (const auto& [edge, part] : edges_) {
      for (int y = edge.first_row; y < edge.end_row; ++y) {
        const int column = edge.find_column(y, width);
        crossings_[bucket_ends_[y - first_row]++] = {column, part, edge.winding};
      }
    }
  }

  // Appends the transitions of the union of all parts, given one row's crossings. Every part is
  // closed, so `windings_` returns to zero after each row.
  void append_row(Crossing* begin, Crossing* end) {
    std::sort(begin, end, compare_columns);
    int covering_part_count = 0;
    bool is_inside = false;
    for (const Crossing* crossing = begin; crossing != end; ++crossing) {
      int& winding = windings_[crossing->part];
      covering_part_count -= winding != 0;
      winding += crossing->winding;
      covering_part_count += winding != 0;
      if (crossing + 1 == end) {
        covering_part_count = winding = 0; // Keeps the transitions paired for an open contour.
      } else if (crossing[1].column == crossing->column) {
        continue;
      }
      if (is_inside != (covering_part_count > 0)) {
        transitions_.push_back(crossing->column);
        is_inside = !is_inside;
      }
    }
  }

  // Removes the pixels without a positive logit from the row that was appended last.
  void filter_last_row(const LogitRow& row) {
    unfiltered_.assign(transitions_.begin() + row_offsets_.back(), transitions_.end());
    transitions_.resize(row_offsets_.back());
    for (size_t i = 0; i < unfiltered_.size(); i += 2) {
      append_positive_spans(row, unfiltered_[i], unfiltered_[i + 1]);
    }
  }

  // Interpolates single pixels only where the adjacent logits change sign, so that a row's cost is
  // proportional to its logit count and not to the output width.
  void append_positive_spans(const LogitRow& row, int begin, int end) {
    const double x_stride = 1.0 / row.x_scale;
    bool is_inside = false;
    const auto has_same_sign = [&](int64_t index) {
      return (row.upper_logits[index] > 0) == is_inside &&
          (row.lower_logits[index] > 0) == is_inside;
    };
    for (int x = begin; x < end; ++x) {
      if (row.is_positive(x) != is_inside) {
        transitions_.push_back(x);
        is_inside = !is_inside;
      }
      const int64_t first_index = static_cast<int64_t>(row.to_logit_x(x));
      int64_t end_index = first_index;
      while (end_index < row.width && has_same_sign(end_index)) {
        ++end_index;
      }
      if (end_index > first_index + 1) {
        x = std::max(x, find_first_pixel((row.left + end_index - 0.5) * x_stride, end) - 1);
      }
    }
    if (is_inside) {
      transitions_.push_back(end);
    }
  }

  std::vector<PartEdge> edges_;
  std::vector<Crossing> crossings_;
  std::vector<Endpoint> endpoints_;
  std::vector<bool> is_row_scanned_;
  std::vector<int64_t> bucket_ends_; // of each row in `crossings_`
  std::vector<size_t> row_offsets_; // of each row in `transitions_`
  std::vector<int> transitions_, unfiltered_;
  std::vector<int> windings_; // one per part
};

} // namespace mp_polarmask
