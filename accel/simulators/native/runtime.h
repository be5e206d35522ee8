// What the vendors' stub runtimes share: the card's facts, its memory, and the way back into Python.
#pragma once

#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace card {

inline char name[64];
inline int devices, generation;
inline size_t capacity;
// Why this thread's last call failed. The vendor's library puts it in its own error.
inline thread_local char error[2048];
inline thread_local long launches;
// The error that CUDA keeps until it is asked for.
inline thread_local int pending_error;
// Set while a vendor's kernel is called only to see whether it takes its arguments.
inline thread_local bool only_checking;
inline int (*call_python)(const char *operation, const int64_t *arguments, int count);

struct Heap {
  std::mutex lock;
  // Each block's device and size. Pinned host memory has the device -1.
  std::map<char *, std::pair<int, size_t>> blocks;
  std::map<int, size_t> used;
};

// Never destroyed, because torch frees memory while the process exits.
inline Heap &heap = *new Heap;

// A run with shapes only goes on past a full card, to learn how much it would need.
inline bool may_overdraw, overdrawn;

// The vendor's allocator answers a refusal by freeing its cache and asking again. Only then is the card full.
inline bool has_room(size_t size, int device) {
  static size_t refused;
  bool fits = size <= capacity && heap.used[device] + size <= capacity;
  overdrawn |= may_overdraw && !fits && size == refused;
  refused = fits ? 0 : size;
  return fits || overdrawn;
}

// Pages cost nothing until they are written, so a card may be larger than the host.
inline bool allocate(void **address, size_t size, int device) {
  std::lock_guard<std::mutex> held(heap.lock);
  if (device >= 0 && !has_room(size, device)) return false;
  size = size ? size : 1;
  void *block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return false;
  heap.blocks[static_cast<char *>(*address = block)] = {device, size};
  heap.used[device] += size;
  return true;
}

inline void release(void *address) {
  std::lock_guard<std::mutex> held(heap.lock);
  auto block = heap.blocks.find(static_cast<char *>(address));
  if (block == heap.blocks.end()) return;
  heap.used[block->second.first] -= block->second.second;
  munmap(address, block->second.second);
  heap.blocks.erase(block);
}

inline size_t free_memory(int device) {
  std::lock_guard<std::mutex> held(heap.lock);
  return heap.used[device] < capacity ? capacity - heap.used[device] : 0;
}

constexpr int PINNED = -1, PAGEABLE = -2;

// The device that an address belongs to, PINNED or PAGEABLE.
inline int owner(const void *pointer) {
  std::lock_guard<std::mutex> held(heap.lock);
  char *address = static_cast<char *>(const_cast<void *>(pointer));
  auto block = heap.blocks.upper_bound(address);
  if (block == heap.blocks.begin()) return PAGEABLE;
  --block;
  return address < block->first + block->second.second ? block->second.first : PAGEABLE;
}

// Work is done before its call returns, so a stream is only a name and an event only a time.
inline void *new_handle() { return new double(0); }

inline void record(void *event) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  *static_cast<double *>(event) = std::chrono::duration<double, std::milli>(now).count();
}

inline float elapsed(void *start, void *end) { return *static_cast<double *>(end) - *static_cast<double *>(start); }

// Code for the card itself cannot run here. Python counts these calls, to learn how far a vendor's kernel got.
inline void refuse(const char *simulator, const char *what) {
  launches++;
  snprintf(error, sizeof error, "%s rule 'not-simulated': %s may work on a card, but the simulator cannot run it.",
           simulator, what);
}

// Calls the method of this name in collectives.py. Returns whether it succeeded.
template <class... Arguments>
bool collective(const char *operation, Arguments... arguments) {
  const int64_t words[] = {0, (int64_t)arguments...};
  return call_python(operation, words + 1, sizeof...(arguments)) == 1;
}

}  // namespace card

EXPORTED void accel_configure(const char *name, int devices, size_t capacity, int generation) {
  strncpy(card::name, name, sizeof card::name - 1);
  card::devices = devices;
  card::capacity = capacity;
  card::generation = generation;
}

EXPORTED void accel_connect(decltype(card::call_python) call_python) { card::call_python = call_python; }
EXPORTED void accel_set_error(const char *message) { strncpy(card::error, message, sizeof card::error - 1); }
EXPORTED void accel_only_check(int only_checking) { card::only_checking = only_checking; }
EXPORTED void accel_allow_overdraft() { card::may_overdraw = true; }
EXPORTED int accel_is_overdrawn() { return card::overdrawn; }
EXPORTED long accel_launches() { return card::pending_error = 0, card::launches; }
