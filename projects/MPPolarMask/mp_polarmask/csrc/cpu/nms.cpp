#include <ATen/Parallel.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "../arguments.h"

namespace mp_polarmask {
namespace {

// One image's valid candidates, sorted by class and left edge. A box is compared only with those
// that start near it, which avoids quadratic time on images with thousands of objects.
class SortedBoxIndex {
 public:
  SortedBoxIndex(const NmsCandidates& candidates, const bool* is_valid, int64_t begin, int64_t end)
      : candidates_(candidates) {
    for (int64_t index = begin; index < end; ++index) {
      if (const float left = candidates.boxes[4 * index]; is_valid[index] && !std::isnan(left)) {
        entries_.emplace_back(SortKey{candidates.classes[index], left}, index);
      }
    }
    std::sort(entries_.begin(), entries_.end());
  }

  // Calls callback(other_index) for each candidate that may be a duplicate of `index`.
  template <typename Callback>
  void for_each_neighbor(int64_t index, Callback callback) const {
    const float left = candidates_.boxes[4 * index], right = candidates_.boxes[4 * index + 2];
    // The IoU with a wider box is below the threshold.
    const float max_width = (right - left) / candidates_.iou_threshold;
    const SortKey first_key{candidates_.classes[index], left - max_width};
    const SortKey end_key{candidates_.classes[index], right};
    auto entry = std::lower_bound(entries_.begin(), entries_.end(), Entry{first_key, 0});
    for (; entry != entries_.end() && entry->first < end_key; ++entry) {
      callback(entry->second);
    }
  }

 private:
  using SortKey = std::pair<int64_t, float>; // class, left edge
  using Entry = std::pair<SortKey, int64_t>; // key, candidate index
  const NmsCandidates& candidates_;
  std::vector<Entry> entries_;
};

at::Tensor apply_batched_nms(
    const at::Tensor& boxes,
    const at::Tensor& classes,
    const at::Tensor& input_is_valid,
    double iou_threshold,
    int64_t max_detections) {
  const NmsArguments args(boxes, classes, input_is_valid, iou_threshold, max_detections);
  bool* is_valid = args.is_valid.data_ptr<bool>();
  int64_t* kept_indices = args.kept_indices.data_ptr<int64_t>();
  at::parallel_for(0, args.batch_size, 1, [&](int64_t first_image, int64_t end_image) {
    for (int64_t image = first_image; image < end_image; ++image) {
      const int64_t begin = image * args.candidate_count, end = begin + args.candidate_count;
      const SortedBoxIndex box_index(args.candidates, is_valid, begin, end);
      int64_t kept_count = 0;
      for (int64_t index = begin; index < end && kept_count < max_detections; ++index) {
        if (!is_valid[index]) {
          continue;
        }
        kept_indices[image * max_detections + kept_count++] = index - begin;
        box_index.for_each_neighbor(index, [&](int64_t other) {
          if (other > index && is_valid[other] && args.candidates.is_duplicate(index, other)) {
            is_valid[other] = false;
          }
        });
      }
    }
  });
  return args.kept_indices;
}

} // namespace

TORCH_LIBRARY_IMPL(mp_polarmask, CPU, m) {
  m.impl("apply_batched_nms", &apply_batched_nms);
}

} // namespace mp_polarmask
