/* Runs one entry of an exported library once, for a process that cannot load it, as under qemu.
 *
 *   probe LIBRARY NAME TARGET ENTRY FILE...
 *
 * Each file is one array, which is mapped and so holds the result afterwards. It exits with 64
 * plus the library's status after a failure, whose message goes to standard output.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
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
  const char *(*error)(void) = find(library, argv[2], "last_error");
  int (*status)(void) = find(library, argv[2], "last_status");
  for (int n = 5; n < argc; n++) {
    int file = open(argv[n], O_RDWR);
    arrays[n - 5] = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  void *context = create(0, NULL, argv[3]);
  if (context && !call(context, atoi(argv[4]), arrays, NULL)) return 0;
  return puts(error()), 64 + status();
}
