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
};
enum { TVMOPS_PATH_BYTES = 4096 };

typedef struct {
  const char *name;
  int64_t bytes;
  int dlpack_code, item_bytes, rank;
  const int64_t *shape;
  int state_of; /* the input of which it is the new value, or -1 */
} tvmops_argument;

/* The arguments are the inputs, the outputs, and the new value of each input that is updated. */
typedef struct {
  const char *name;
  int inputs, outputs, count;
  const tvmops_argument *arguments;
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
  const tvmops_feature *features;
  const tvmops_gpu_kernel *kernels;
  const tvmops_program *programs;
  int64_t arena_bytes, scratch_bytes;
  int block_count;
  const tvmops_block *blocks;
  void **addresses; /* of the blocks, while it has users */
  int users;
} tvmops_variant;

typedef struct {
  int entry_count, variant_count;
  const tvmops_signature *signatures;
  tvmops_variant *variants; /* the most demanding first */
  const char *weights;      /* null if they are in `weights_file` */
  const char *weights_file;
  int64_t weights_bytes;
  unsigned char weights_digest[32];
  uint64_t weights_checksum;
  const char *simulator; /* the file that stands in for the CUDA driver, if any */
} tvmops_description;

extern const tvmops_description tvmops_library;

#define TVMOPS_EMBED(name, section, file)                                       \
  __asm__(".pushsection " section ",\"a\"\n.balign 64\n.globl " #name "\n" #name \
          ": .incbin \"" file "\"\n.byte 0\n.popsection");                       \
  extern const char name[] __attribute__((visibility("hidden")))

/* sessions.c. A session is what the exported header calls a context. */
typedef struct tvmops_session tvmops_session;
tvmops_session *tvmops_create(int threads, const char *weights, const char *target);
int tvmops_call(tvmops_session *, int entry, void *const *arrays, void *stream);
const char *tvmops_target(const tvmops_session *);
void tvmops_destroy(tvmops_session *);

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
  int64_t salt, run; /* as in tvmops_context */
} tvmops_workspace;

extern const bool tvmops_on_gpu;
int tvmops_start(void);
int tvmops_enter(void);
void tvmops_leave(void);
int tvmops_default_threads(void);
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
/* `check` gets the number of a failed check or 0, and `index` the index that failed it. */
int tvmops_execute(const tvmops_function *, const tvmops_workspace *, void *const *constants,
                   void *const *io, int *check, int64_t *index);

#endif
