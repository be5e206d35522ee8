// An allocator for large host tensors that keeps freed memory, in huge pages where it can have them.
//
// glibc can be told to keep freed memory too, but it parks the scraps left by alignment between the large
// blocks, which then cannot merge. Its heap ends up a quarter larger than what is in use, and creeps.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t SMALLEST = 32 << 10, ALIGNMENT = 64, HUGE_PAGE = 2 << 20;

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// Best fit within one reserved range of addresses, which becomes usable from its start as needed.
struct Heap {
  char *start, *end, *limit;
  std::mutex lock;
  std::map<char*, size_t> taken, gaps;
  std::set<std::pair<size_t, char*>> gaps_by_size;

  bool holds(void* data) const { return start <= data && data < limit; }

  void close_gap(char* at, size_t size) {
    gaps.erase(at);
    gaps_by_size.erase({size, at});
  }

  void open_gap(char* at, size_t size) {
    if (auto after = gaps.find(at + size); after != gaps.end()) {
      size += after->second;
      close_gap(after->first, after->second);
    }
    if (auto before = gaps.lower_bound(at); before != gaps.begin() && (--before)->first + before->second == at) {
      at = before->first, size += before->second;
      close_gap(before->first, before->second);
    }
    gaps[at] = size;
    gaps_by_size.insert({size, at});
  }

  bool grow_to_fit(size_t size) {
    auto last = gaps.rbegin();
    size_t spare = last != gaps.rend() && last->first + last->second == end ? last->second : 0;
    size_t more = round_up(size - spare, HUGE_PAGE);
    if (more > size_t(limit - end) || mprotect(end, more, PROT_READ | PROT_WRITE)) return false;
    open_gap(end, more);
    end += more;
    return true;
  }

  char* take(size_t size) {
    if (size < SMALLEST || size > size_t(limit - start)) return nullptr;
    // The extra line keeps tensors whose sizes are powers of two from sharing cache sets.
    size = round_up(size, ALIGNMENT) + ALIGNMENT;
    std::lock_guard<std::mutex> held(lock);
    if (gaps_by_size.lower_bound({size, nullptr}) == gaps_by_size.end() && !grow_to_fit(size)) return nullptr;
    auto [room, at] = *gaps_by_size.lower_bound({size, nullptr});
    close_gap(at, room);
    if (room > size) open_gap(at + size, room - size);
    taken[at] = size;
    return at;
  }

  void give_back(char* at) {
    std::lock_guard<std::mutex> held(lock);
    open_gap(at, taken.extract(at).mapped());
  }
};

// Never destroyed: tensors are still being freed while the process exits.
Heap* heap;

void release(void* data) {
  if (!data) return;
  c10::profiledCPUMemoryReporter().Delete(data);
  heap->holds(data) ? heap->give_back(static_cast<char*>(data)) : c10::free_cpu(data);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = heap->take(size);
    // torch's own allocation also words the error when there is no memory.
    if (!data) data = c10::alloc_cpu(size);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

// Returns whether tensors now come from the heap, which may grow to `bytes`.
extern "C" __attribute__((visibility("default"))) int install(size_t bytes) {
  if (heap) return true;
  void* range = mmap(nullptr, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return false;
  char* start = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(range), HUGE_PAGE));
  madvise(start, bytes, MADV_HUGEPAGE);
  heap = new Heap{start, start, start + bytes};
  pthread_atfork([] { heap->lock.lock(); }, [] { heap->lock.unlock(); }, [] { heap->lock.unlock(); });
  c10::SetCPUAllocator(new Allocator);
  return true;
}
