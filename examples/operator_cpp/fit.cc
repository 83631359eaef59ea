// Fits a dense layer to a teacher's outputs by gradient descent, with an exported operator.
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "dense.h"

using Array = std::vector<float>;

static void require(bool succeeded) {
  if (!succeeded) throw std::runtime_error(dense_last_error());
}

static Array noise(size_t size, float spread) {
  static std::mt19937 generator(0);
  std::normal_distribution<float> normal(0, spread);
  Array array(size);
  for (float &value : array) value = normal(generator);
  return array;
}

int main() {
  std::unique_ptr<dense_context, decltype(&dense_destroy)> owner(dense_create(0), dense_destroy);
  dense_context *context = owner.get();
  require(context);

  Array x = noise(DENSE_FORWARD_X_SIZE, 1), wanted(DENSE_FORWARD_OUTPUT_SIZE);
  Array w = noise(DENSE_FORWARD_W_SIZE, 0.3f), b = noise(DENSE_FORWARD_B_SIZE, 0.3f);
  require(dense_forward(context, x.data(), w.data(), b.data(), wanted.data()) == DENSE_OK);

  w.assign(w.size(), 0);
  b.assign(b.size(), 0);
  Array y(wanted.size()), dy(y.size()), dx(x.size()), dw(w.size()), db(b.size());
  for (int step = 0; step <= 300; step++) {
    require(dense_forward(context, x.data(), w.data(), b.data(), y.data()) == DENSE_OK);
    float loss = 0;
    for (size_t n = 0; n < y.size(); n++) {
      float error = y[n] - wanted[n];
      loss += error * error / y.size();
      dy[n] = 2 * error / y.size();
    }
    if (step % 100 == 0) std::printf("step %d: loss %g\n", step, loss);
    require(dense_backward(context, x.data(), w.data(), b.data(), dy.data(), dx.data(), dw.data(),
                           db.data()) == DENSE_OK);
    for (size_t n = 0; n < w.size(); n++) w[n] -= dw[n];
    for (size_t n = 0; n < b.size(); n++) b[n] -= db[n];
  }
}
