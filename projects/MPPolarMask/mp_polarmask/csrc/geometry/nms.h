#pragma once

#include "common.h"

namespace mp_polarmask {

// The K candidates of each of B images, flattened.
struct NmsCandidates {
  const float* boxes; // (B * K, 4), XYXY
  const int64_t* classes; // (B * K,)
  float iou_threshold;

  // Returns whether two candidates have the same class and an IoU above the threshold.
  HOST_DEVICE bool is_duplicate(int64_t index, int64_t other_index) const {
    if (classes[index] != classes[other_index]) {
      return false;
    }
    const float *a = boxes + 4 * index, *b = boxes + 4 * other_index;
    const float intersection = scalar_max(scalar_min(a[2], b[2]) - scalar_max(a[0], b[0]), 0.f) *
        scalar_max(scalar_min(a[3], b[3]) - scalar_max(a[1], b[1]), 0.f);
    const float area_sum = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    return intersection > iou_threshold * (area_sum - intersection);
  }
};

} // namespace mp_polarmask
