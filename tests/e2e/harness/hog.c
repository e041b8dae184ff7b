// Allocates memory as it is told. The arguments are steps to take in order, and each FILE is within $T:
//   grow MIB     touch that much more memory    rate MIB     grow by at most that much a second
//   spin MS      use that much CPU time         fork         make a child that shares every page
//   mark FILE    add a line to the file         gate FILE    wait until the file exists
//   swap         push what it holds to swap     count FILE   keep the MiB touched in the file, in binary
//   poll FILE    wait as gate does, busily      free         give what it holds back with MADV_FREE
//   map PATH     map a file, and touch it all   check        fail unless it holds all that it has touched
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20, MAX_MIB = 4096, PAGEOUT = 21 };

static void check(int holds, const char *what) {
  if (!holds) perror(what), exit(99);
}

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  check(getenv("T") && chdir(getenv("T")) == 0, "$T");
  int private = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  volatile char *memory = mmap(0, (size_t)MAX_MIB * MIB, PROT_READ | PROT_WRITE, private, -1, 0);
  check(memory != MAP_FAILED, "mmap");
  uint64_t unrecorded = 0;
  volatile uint64_t *held = &unrecorded;
  double rate = 1e9;
  for (int i = 1; i < argc; i++) {
    const char *step = argv[i];
    if (!strcmp(step, "fork")) {
      if (fork() == 0) pause();
    } else if (!strcmp(step, "swap")) {
      check(madvise((void *)memory, *held * MIB, PAGEOUT) == 0, step);
    } else if (!strcmp(step, "rate")) {
      rate = atoi(argv[++i]);
    } else if (!strcmp(step, "grow")) {
      double began = seconds(CLOCK_MONOTONIC);
      for (int done = 0, wanted = atoi(argv[++i]); done < wanted; done++, ++*held) {
        while (seconds(CLOCK_MONOTONIC) < began + done / rate) usleep(200);
        for (int at = 0; at < MIB; at += 4096) memory[*held * MIB + at] = 1;
      }
    } else if (!strcmp(step, "spin")) {
      double until = seconds(CLOCK_PROCESS_CPUTIME_ID) + atoi(argv[++i]) / 1e3;
      while (seconds(CLOCK_PROCESS_CPUTIME_ID) < until) continue;
    } else if (!strcmp(step, "mark")) {
      check(dprintf(open(argv[++i], O_WRONLY | O_CREAT | O_APPEND, 0666), "%d\n", getpid()) > 0, step);
    } else if (!strcmp(step, "gate")) {
      for (i++; access(argv[i], F_OK);) usleep(50000);
    } else if (!strcmp(step, "poll")) {
      for (i++; access(argv[i], F_OK);) check(errno == ENOENT, step);
    } else if (!strcmp(step, "free")) {
      check(madvise((void *)memory, *held * MIB, MADV_FREE) == 0, step);
    } else if (!strcmp(step, "map")) {
      int file = open(argv[++i], O_RDWR);
      off_t size = lseek(file, 0, SEEK_END);
      volatile char *mapped = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
      check(mapped != MAP_FAILED, step);
      for (off_t at = 0; at < size; at += 4096) mapped[at] = 1;
    } else if (!strcmp(step, "check")) {
      for (uint64_t at = 0; at < *held * MIB; at += 4096) check(memory[at] == 1, step);
    } else if (!strcmp(step, "count")) {
      int file = open(argv[++i], O_RDWR | O_CREAT | O_TRUNC, 0666);
      check(ftruncate(file, sizeof *held) == 0, step);
      held = mmap(0, sizeof *held, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    } else {
      check(0, step);
    }
  }
}
