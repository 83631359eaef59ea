/* host.h, with a call before and after each launch, in which Python records an event. */
#include "host.h"

__attribute__((visibility("default"))) void (*tvmops_stamp)(const char *kernel);

#undef TVMOPS_RUN
#define TVMOPS_RUN(kernel, blocks, ...)                                         \
  do {                                                                          \
    void *args[] = {__VA_ARGS__, NULL};                                         \
    tvmops_enqueue(context, &kernel, blocks, args, sizeof args / sizeof *args); \
    if (tvmops_stamp) tvmops_stamp(NULL);                                       \
    tvmops_flush(context);                                                      \
    if (tvmops_stamp) tvmops_stamp(#kernel);                                    \
  } while (0)
