// Makes the compiles of hungry/ overlap, however busy the machine is. This library is preloaded into the compiler.
//
// Each table's compile waits to start until the file $GATES/start exists, and then keeps its memory until
// $GATES/finish exists. Whoever runs the build opens the first when two compiles are running, and the second
// when the farm has had to park or stop one.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_gated;

static void wait_for(const char *gate) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("GATES"), gate);
  // A test that has failed opens no gate, and its build must still end. The wait lasts ten minutes at most.
  for (int tries = 0; is_gated && tries < 30000 && access(path, F_OK) != 0; tries++) usleep(20000);
}

__attribute__((constructor)) static void start(int count, char **words) {
  const char *tables[] = {"red.cc", "green.cc", "blue.cc"};
  for (int word = 1; word < count && strstr(words[0], "cc1plus"); word++) {
    for (int table = 0; table < 3; table++) is_gated |= strcmp(words[word], tables[table]) == 0;
  }
  wait_for("start");
}

__attribute__((destructor)) static void finish(void) { wait_for("finish"); }
