/* Each thread's last error. */
#include <stdarg.h>
#include <stdio.h>

#include "exported.h"

static _Thread_local char message[1024];
static _Thread_local int last;

int tvmops_fail(int status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return last = status;
}

const char *tvmops_last_error(void) { return message; }

int tvmops_last_status(void) { return last; }
