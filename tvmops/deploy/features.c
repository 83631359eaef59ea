/* Lets features.py ask this CPU what an exported library would. */
#include "exported/cpu_features.h"

__attribute__((visibility("default"))) int present(unsigned leaf, unsigned subleaf, unsigned word,
                                                   unsigned bit, unsigned state) {
  return tvmops_present(&(tvmops_feature){"", leaf, subleaf, word, bit, state});
}
