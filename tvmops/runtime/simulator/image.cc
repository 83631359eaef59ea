// Linked into every kernel's image: passes the kernel's calls and g++'s hooks on to the driver.
#include "calls.h"
#include "halves.h"

// The linker defines both.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

static sim::Image image = {sim::VERSION, __ehdr_start, _end, {}};
static sim::Hooks &hooks = image.hooks;

extern "C" [[gnu::visibility("default")]] sim::Image *tvmops_sim_image() { return &image; }

namespace sim {

static unsigned rank() { return hooks.position->thread / block_size(); }
unsigned thread_index() { return hooks.position->thread % block_size(); }
unsigned block_index() { return hooks.position->block * hooks.position->cluster + rank(); }
unsigned block_size() { return hooks.position->threads / hooks.position->cluster; }
unsigned grid_size() { return hooks.position->blocks * hooks.position->cluster; }
char *shared_block() { return hooks.shared + rank() * hooks.position->shared_stride; }

float widen_half(unsigned short bits) { return from_half(bits); }
unsigned short narrow_to_half(float x) { return round_to_half(x); }
unsigned short narrow_to_bfloat(float x) { return round_to_bfloat(x); }

int barrier(int vote) { return hooks.barrier(vote, __builtin_return_address(0)); }

Bits exchange(Operation operation, unsigned mask, Bits value, int operand, int width) {
  return hooks.exchange(operation, mask, value, operand, width);
}

Words load_matrices(Operation operation, const void *row) {
  return hooks.load_matrices(operation, row, __builtin_return_address(0));
}

Floats multiply(Operation operation, Floats d, Words a, unsigned b0, unsigned b1) {
  return hooks.multiply(operation, d, a, b0, b1, __builtin_return_address(0));
}

void copy_async(void *to, const void *from, int bytes, bool valid) {
  hooks.copy_async(to, from, bytes, valid);
}
void commit_copies() { hooks.commit_copies(); }
void await_copies(int pending) { hooks.await_copies(pending); }

const HopperHooks &hopper() { return hooks.hopper; }
void start_product(const Product &part) {
  hooks.hopper.start_product(part, __builtin_return_address(0));
}
void await_products(int pending) { hooks.hopper.await_products(pending, __builtin_return_address(0)); }

// Only one fiber runs at a time, so a plain update is atomic.
template <class T> T atomic(Update update, T *address, T value) {
  hooks.atomic(address, sizeof(T));
  T old = *address;
  if (update == ADD)
    *address = T(Bits(old) + Bits(value));
  else if (update == MIN ? value < old : value > old)
    *address = value;
  return old;
}
template int atomic(Update, int *, int);
template unsigned atomic(Update, unsigned *, unsigned);
template long long atomic(Update, long long *, long long);
template Bits atomic(Update, Bits *, Bits);

}  // namespace sim

// What UBSan says of an access. The layout is that of its runtime's TypeMismatchData.
struct Mismatch {
  const char *file;
  unsigned line, column;
  const void *type;
  unsigned char log_alignment;
};

#define ACCESSES(bytes)                                         \
  void __tsan_read##bytes(void *p) { hooks.read(p, bytes); }    \
  void __tsan_write##bytes(void *p) { hooks.write(p, bytes); }

#pragma GCC visibility push(hidden)
extern "C" {
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(void *p, unsigned long bytes) { hooks.read(p, bytes); }
void __tsan_write_range(void *p, unsigned long bytes) { hooks.write(p, bytes); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(Mismatch *access, void *p) {
  hooks.misaligned(p, 1ul << access->log_alignment);
}
void __ubsan_handle_out_of_bounds_abort() { hooks.trap("overrun: an index is outside its array"); }
void __ubsan_handle_divrem_overflow_abort() { hooks.trap("integer division by zero"); }
}
#pragma GCC visibility pop
