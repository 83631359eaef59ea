/* Checks the sizes of a call, and works out the shapes and byte counts that follow from them.
 *
 * Each term is worked out for a range of each Dim. Ranges of one value give exact results, and wider
 * ones bound the memory of all the runs within them.
 */
#include <inttypes.h>
#include <stdio.h>

#include "../runtime.h"
#include "exported.h"

/* No address space is larger. Sums of such counts, and their products with threads, fit. */
static const int64_t MOST_BYTES = (int64_t)1 << 48;

/* "batch=2, tokens=9" */
static const char *listed(const tvmops_signature *signature, const tvmops_range *terms,
                          char text[512]) {
  size_t length = 0;
  text[0] = 0;
  for (int n = 0; n < signature->dim_count && length < 512; n++)
    if (signature->dims[n].role != TVMOPS_INTERNAL || terms[n].high > signature->dims[n].min)
      length += snprintf(text + length, 512 - length, "%s%s=%" PRId64, length ? ", " : "",
                         signature->dims[n].name, terms[n].high);
  return text;
}

/* False if it overflows. */
static bool combine(int op, int64_t a, int64_t b, int64_t *result) {
  if (op == TVMOPS_ADD) return !__builtin_add_overflow(a, b, result);
  if (op == TVMOPS_MULTIPLY) return !__builtin_mul_overflow(a, b, result);
  *result = op == TVMOPS_DIVIDE ? tvmops_divide(a, b)
            : op == TVMOPS_MIN  ? tvmops_min(a, b)
                                : tvmops_max(a, b);
  return true;
}

/* Each operation is monotonic in either operand alone, so its extremes lie at the corners. */
static bool combine_ranges(int op, tvmops_range a, tvmops_range b, tvmops_range *result) {
  if (!combine(op, a.low, b.low, &result->low)) return false;
  result->high = result->low;
  for (int corner = 1; corner < 4 && (a.low != a.high || b.low != b.high); corner++) {
    int64_t value;
    if (!combine(op, corner & 1 ? a.high : a.low, corner & 2 ? b.high : b.low, &value)) return false;
    *result = (tvmops_range){tvmops_min(result->low, value), tvmops_max(result->high, value)};
  }
  return true;
}

int tvmops_evaluate(const tvmops_signature *signature, tvmops_range *terms) {
  bool fits = true;
  for (int n = signature->dim_count; fits && n < signature->term_count; n++) {
    const tvmops_term *term = &signature->terms[n];
    if (term->op == TVMOPS_NUMBER) terms[n] = (tvmops_range){term->a, term->a};
    else if (term->op == TVMOPS_BYTES) fits = (terms[n] = terms[term->a]).high <= MOST_BYTES;
    else fits = combine_ranges(term->op, terms[term->a], terms[term->b], &terms[n]);
  }
  if (fits) return TVMOPS_OK;
  char text[512];
  return tvmops_fail(TVMOPS_BAD_SIZE, "%s: %s is too large for any machine's memory",
                     signature->name, listed(signature, terms, text));
}

int tvmops_out_of_range(const tvmops_signature *signature, const tvmops_dim *dim, int64_t value) {
  if (dim->role != TVMOPS_GIVEN)
    return tvmops_fail(TVMOPS_BAD_SIZE, "%s: the capacity for '%s' cannot be %" PRId64,
                       signature->name, dim->name, value);
  return tvmops_fail(TVMOPS_BAD_SIZE,
                     "%s: '%s' must be from %" PRId64 " to %" PRId64 ", not %" PRId64
                     "; pass other sizes, or export with wider bounds if the model allows them",
                     signature->name, dim->name, dim->min, dim->max, value);
}

int tvmops_measure(const tvmops_signature *signature, const int64_t *sizes, tvmops_range *terms) {
  if (signature->dim_count && !sizes)
    return tvmops_fail(TVMOPS_BAD_ARGUMENT, "%s has open sizes, such as '%s', but `sizes` is null",
                       signature->name, signature->dims[0].name);
  for (int n = 0; n < signature->dim_count; n++) {
    const tvmops_dim *dim = &signature->dims[n];
    int64_t value = dim->role == TVMOPS_INTERNAL ? dim->min : sizes[dim->field];
    if (dim->role == TVMOPS_GIVEN ? value < dim->min || value > dim->max : value < 0)
      return tvmops_out_of_range(signature, dim, value);
    terms[n].low = terms[n].high = tvmops_min(value, dim->max);
  }
  int status = tvmops_evaluate(signature, terms);
  for (const tvmops_condition *each = signature->conditions; !status && each->text; each++) {
    int64_t left = terms[each->left].low, right = terms[each->right].low;
    char text[512];
    if (each->equal ? left != right : left > right)
      status = tvmops_fail(TVMOPS_BAD_SIZE, "%s: %s, which fails for %s", signature->name,
                           each->text, listed(signature, terms, text));
  }
  return status;
}

int tvmops_shapes(int entry, const int64_t *sizes, int64_t *const *shapes) {
  const tvmops_signature *signature = &tvmops_library.signatures[entry];
  tvmops_range terms[signature->term_count];
  int status = tvmops_measure(signature, sizes, terms);
  for (int n = 0; !status && n < signature->outputs; n++) {
    const tvmops_argument *output = &signature->arguments[signature->inputs + n];
    for (int axis = 0; shapes[n] && axis < output->rank; axis++)
      shapes[n][axis] = terms[output->shape[axis]].low;
  }
  return status;
}
