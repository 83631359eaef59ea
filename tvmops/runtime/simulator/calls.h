// The functions that `image.cc` gives to kernels.
#pragma once
#include "abi.h"

#pragma GCC visibility push(hidden)
namespace sim {

// These do not change while one thread runs a kernel.
[[gnu::const]] unsigned thread_index(), block_index(), block_size(), grid_size();
[[gnu::const]] char *shared_block();

[[gnu::const]] float widen_half(unsigned short);
[[gnu::const]] unsigned short narrow_to_half(float), narrow_to_bfloat(float);

int barrier(int vote);
Bits exchange(Operation, unsigned mask, Bits value, int operand, int width);
Words load_matrices(Operation, const void *row);
Floats multiply(Operation, Floats d, Words a, unsigned b0, unsigned b1);
void copy_async(void *to, const void *from, int bytes, bool valid);
void commit_copies();
void await_copies(int pending);

[[gnu::const]] const HopperHooks &hopper();
void start_product(const Product &);
void await_products(int pending);

enum Update { ADD, MIN, MAX };
template <class T> T atomic(Update, T *address, T value);

}  // namespace sim
#pragma GCC visibility pop
