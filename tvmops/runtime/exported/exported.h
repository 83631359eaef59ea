/* The tables that describe an exported library, and the runtime that is linked in to serve them. */
#ifndef TVMOPS_EXPORTED_H
#define TVMOPS_EXPORTED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The numbers are part of the exported interface: see `STATUSES` in binding.py. */
enum {
  TVMOPS_OK,
  TVMOPS_BAD_ARGUMENT,
  TVMOPS_BAD_INDEX,
  TVMOPS_TOO_MANY_STEPS,
  TVMOPS_BAD_WEIGHTS,
  TVMOPS_NO_MEMORY,
  TVMOPS_UNAVAILABLE,
  TVMOPS_BAD_SIZE,
  TVMOPS_NO_ROOM,
};
enum { TVMOPS_PATH_BYTES = 4096 };

/* An entry's sizes are a list of terms, which its Dims open. Each later one is the number `a`, the
 * earlier term `a` as a count of bytes, or an operation on the earlier terms `a` and `b`. */
enum { TVMOPS_NUMBER, TVMOPS_BYTES, TVMOPS_ADD, TVMOPS_MULTIPLY, TVMOPS_DIVIDE, TVMOPS_MIN, TVMOPS_MAX };
typedef struct {
  int op;
  int64_t a, b;
} tvmops_term;

typedef struct {
  int64_t low, high;
} tvmops_range;

/* The caller gives a Dim, or the data decides it. No output has one that is internal. */
enum { TVMOPS_GIVEN, TVMOPS_DECIDED, TVMOPS_INTERNAL };
typedef struct {
  const char *name;
  int role, field; /* its place in the header's struct */
  int64_t min, max;
} tvmops_dim;

/* That axis of that input is `slope * dim + rest`. Earlier readings give the term `rest`. */
typedef struct {
  int dim, input, axis, rest;
  int64_t slope;
} tvmops_reading;

typedef struct {
  const char *text;
  int left, right; /* terms */
  bool equal;      /* or else left <= right */
} tvmops_condition;

typedef struct {
  const char *name;
  int bytes; /* a term, as is each axis of `shape` */
  int dlpack_code, item_bytes, rank;
  const int *shape;
  int state_of;  /* the input of which it is the new value, or -1 */
  bool in_place; /* whether it may be that input's very memory */
} tvmops_argument;

/* The arguments are the inputs, the outputs, and the new value of each input that is updated. */
typedef struct {
  const char *name;
  int inputs, outputs, count;
  const tvmops_argument *arguments;
  int dim_count, term_count;
  const tvmops_dim *dims;         /* those that are given come first */
  const tvmops_reading *readings; /* one for each of those */
  const tvmops_term *terms;
  const tvmops_condition *conditions; /* they end with an empty one */
} tvmops_signature;

typedef struct {
  int status;
  const char *before, *after; /* the index goes between them, unless `after` is null */
} tvmops_fault;

/* A generated function. `constants` holds numbers of blocks, and ends with -1. */
typedef struct {
  void (*code)(void);
  const int *constants;
  const tvmops_fault *faults;
} tvmops_function;

/* `prepare` fills the blocks in `folded`. It has no code if that was done at export. */
typedef struct {
  tvmops_function main, prepare;
  const int *folded;
  int arena, scratch; /* the terms that count the bytes of `main`; scratch is for each thread */
} tvmops_program;

typedef struct {
  int64_t offset, bytes; /* in the weights; the offset of a block that is yet to be folded is -1 */
  bool kept;             /* whether runs read it, and not only `prepare` */
} tvmops_block;

/* A bit of CPUID, with the register state that the system must save; or a bit of an auxv word. */
typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} tvmops_feature;

typedef struct {
  void *kernel;
  const char *ptx;
} tvmops_gpu_kernel;

/* The code for one target. `features` and `kernels` each end with an empty item. */
typedef struct {
  const char *target;
  int capability;
  int shared_bytes; /* the most that a block of one of its kernels needs */
  bool portable;    /* whether its PTX serves later architectures */
  const tvmops_feature *features;
  const tvmops_gpu_kernel *kernels;
  const tvmops_program *programs;
  int64_t arena_bytes, scratch_bytes; /* for `prepare` */
  int block_count;
  const tvmops_block *blocks;
  void **addresses; /* of the blocks, while it has users */
  int users;
} tvmops_variant;

/* The state that contexts keep. A run takes its length to the term `following`, and needs room for
 * the term `needed`. If nothing grows, the two fields of the header's struct are -1. */
typedef struct {
  const int *axes; /* along which each part grows, or -1 */
  int length_field, spare_field, needed, following;
} tvmops_kept;

typedef struct {
  int entry_count, variant_count, field_count;
  const tvmops_signature *signatures;
  tvmops_variant *variants; /* the most demanding first */
  const char *weights;      /* null if they are in `weights_file` */
  const char *weights_file;
  int64_t weights_bytes;
  unsigned char weights_digest[32];
  uint64_t weights_checksum;
  const char *simulator; /* the file that stands in for the CUDA driver, if any */
  const tvmops_kept *kept;
} tvmops_description;

extern const tvmops_description tvmops_library;

#define TVMOPS_EMBED(name, section, file)                                       \
  __asm__(".pushsection " section ",\"a\"\n.balign 64\n.globl " #name "\n" #name \
          ": .incbin \"" file "\"\n.byte 0\n.popsection");                       \
  extern const char name[] __attribute__((visibility("hidden")))

/* sessions.c. A session is what the exported header calls a context. */
typedef struct tvmops_session tvmops_session;
tvmops_session *tvmops_create(int threads, const char *weights, const char *target);
const char *tvmops_target(const tvmops_session *);
void tvmops_destroy(tvmops_session *);

/* calls.c. `sizes` is the header's struct. */
int tvmops_call(tvmops_session *, int entry, int64_t *sizes, void *const *arrays, void *stream);
int tvmops_reserve(tvmops_session *, const int64_t *sizes);

/* state.c. `arrays` holds the inputs that are not state, and then the outputs. */
int tvmops_step(tvmops_session *, int64_t *sizes, void *const *arrays);
int tvmops_truncate(tvmops_session *, int64_t length);
int tvmops_reset(tvmops_session *);
int64_t tvmops_length(const tvmops_session *);

/* sizes.c. `tvmops_evaluate` fills in the terms that follow the Dims. `tvmops_measure` checks the
 * caller's sizes, and fills in all. */
int tvmops_evaluate(const tvmops_signature *, tvmops_range *terms);
int tvmops_measure(const tvmops_signature *, const int64_t *sizes, tvmops_range *terms);
int tvmops_out_of_range(const tvmops_signature *, const tvmops_dim *, int64_t value);
int tvmops_shapes(int entry, const int64_t *sizes, int64_t *const *shapes);

/* errors.c. `tvmops_fail` records the calling thread's error, and returns `status`. */
__attribute__((format(printf, 2, 3))) int tvmops_fail(int status, const char *format, ...);
const char *tvmops_last_error(void);
int tvmops_last_status(void);

/* weights.c */
int tvmops_beside(const char *name, char path[TVMOPS_PATH_BYTES]);
int tvmops_map_weights(const char *path, const char **weights);
void tvmops_unmap_weights(const char *weights);

/* ffi.c */
int tvmops_ffi_call(int entry, const void *arguments, int32_t count);

/* The device: cpu.c or cuda.c. Those that return an int return a status. */
typedef struct {
  char *arena;
  int64_t arena_bytes, scratch_bytes;
  int threads;
  void *stream;
  int64_t salt, run, *sizes; /* as in tvmops_context */
  void *queue;               /* of a GPU's launches */
} tvmops_workspace;

extern const bool tvmops_on_gpu;
int tvmops_start(void);
int tvmops_enter(void);
void tvmops_leave(void);
int tvmops_default_threads(void);
int tvmops_open_workspace(tvmops_workspace *);
void tvmops_close_workspace(tvmops_workspace *);
/* Now, since starting a thread allocates. */
void tvmops_start_threads(const tvmops_workspace *);
/* How well the variant suits this machine. With 0 it cannot run, and an error says why. */
int tvmops_fitness(const tvmops_variant *);
int tvmops_load_code(const tvmops_variant *);
void tvmops_unload_code(const tvmops_variant *);
void tvmops_stop(void);
int tvmops_allocate(int64_t bytes, void **block);
void tvmops_free(void *block);
/* Makes weights readable by kernels. A GPU gets a copy, which is to be freed. */
int tvmops_place(const char *weights, int64_t bytes, void **block);
int tvmops_copy(void *to, const void *from, int64_t bytes, void *stream);
int tvmops_wait(void);
/* `check` gets what the function returns, and `index` the index that failed a check. */
int tvmops_execute(const tvmops_function *, const tvmops_workspace *, void *const *constants,
                   void *const *io, int *check, int64_t *index);

#endif
