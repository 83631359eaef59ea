/* Runs one entry of an exported library once, for a process that cannot load it, as under qemu.
 *
 *   probe LIBRARY NAME TARGET ENTRY SIZES FILE...
 *
 * SIZES are the fields of its struct with commas between them, or empty. Each file is one array,
 * which is mapped and so holds the result afterwards. It exits with 64 plus the library's status
 * after a failure, whose message goes to standard output.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *find(void *library, const char *name, const char *function) {
  char symbol[256];
  snprintf(symbol, sizeof symbol, "%s_%s", name, function);
  return dlsym(library, symbol);
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW), *arrays[argc];
  if (!library) return puts(dlerror()), 1;
  void *(*create)(int, const char *, const char *) = find(library, argv[2], "create_with");
  int (*call)(void *, int, void *const *, void *) = find(library, argv[2], "call");
  int (*sized)(void *, int, int64_t *, void *const *, void *) = find(library, argv[2], "call_sized");
  const char *(*error)(void) = find(library, argv[2], "last_error");
  int (*status)(void) = find(library, argv[2], "last_status");
  for (int n = 6; n < argc; n++) {
    int file = open(argv[n], O_RDWR);
    arrays[n - 6] = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  void *context = create(0, NULL, argv[3]);
  int64_t sizes[strlen(argv[5]) + 1], *field = sizes;
  for (char *text = strtok(argv[5], ","); text; text = strtok(NULL, ",")) *field++ = atoll(text);
  int entry = atoi(argv[4]);
  if (context && !(sized ? sized(context, entry, sizes, arrays, NULL) : call(context, entry, arrays, NULL)))
    return 0;
  return puts(error()), 64 + status();
}
