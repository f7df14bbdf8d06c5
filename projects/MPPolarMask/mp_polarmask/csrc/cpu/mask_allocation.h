// Allocates zeroed masks, which are mostly background. Newly mapped pages are zero and cost nothing
// until they are written. Clearing the most recently freed mapping is faster still, and is the
// common case between video frames.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <memory>

namespace mp_polarmask {

struct MemoryMapping {
  explicit MemoryMapping(uint64_t size)
      : byte_count(size),
        data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    TORCH_CHECK(
        data != MAP_FAILED, "cannot allocate ", byte_count, " bytes for masks: use RLE instead");
#ifdef MADV_HUGEPAGE
    // Above this size, huge pages waste too much memory: a small object makes a full page resident.
    constexpr uint64_t kMaxHugePageBytes = 1 << 30;
    madvise(data, byte_count, byte_count <= kMaxHugePageBytes ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }
  MemoryMapping(const MemoryMapping&) = delete;
  ~MemoryMapping() {
    munmap(data, byte_count);
  }

  const uint64_t byte_count;
  void* const data;
};

inline at::Tensor allocate_masks(int64_t mask_count, int64_t height, int64_t width) {
  constexpr uint64_t kMinMappedBytes = 1 << 20;
  constexpr uint64_t kMaxCachedBytes = 1 << 27;
  static std::atomic<MemoryMapping*> cached_mapping{nullptr}; // the most recently freed one
  uint64_t byte_count = 0;
  const bool has_overflow =
      c10::mul_overflows(uint64_t(mask_count), uint64_t(height * width), &byte_count);
  if (has_overflow || byte_count < kMinMappedBytes) {
    return at::zeros({mask_count, height, width}, at::kBool);
  }
  std::unique_ptr<MemoryMapping> mapping(cached_mapping.exchange(nullptr));
  if (mapping && byte_count <= mapping->byte_count && mapping->byte_count <= 2 * byte_count) {
    at::parallel_for(0, byte_count, kMinMappedBytes, [&](int64_t begin, int64_t end) {
      std::memset(static_cast<char*>(mapping->data) + begin, 0, end - begin);
    });
  } else {
    mapping = std::make_unique<MemoryMapping>(byte_count);
  }
  MemoryMapping* const storage = mapping.release();
  const auto deleter = [storage](void*) {
    delete (storage->byte_count <= kMaxCachedBytes ? cached_mapping.exchange(storage) : storage);
  };
  return at::from_blob(storage->data, {mask_count, height, width}, deleter, at::kBool);
}

} // namespace mp_polarmask
