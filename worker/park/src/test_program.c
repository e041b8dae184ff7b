// A program for the tests to park. It exits with 1 as soon as it notices that it was disturbed.
//
//   churn      Threads, forks and signals keep each other busy, until standard input ends.
//   wait CALL  The only thread fills 16 MiB, and waits in CALL for a byte or for SIGUSR1.
//   share      Four forks share 16 MiB, and wait for standard input to end.
//   flood MIB  The program writes that much to standard output with one call.
//   free       The program gives half of 32 MiB back with MADV_FREE, and waits for standard input to end.
//   timer, aio, idle   The program sets that up, if anything, and waits for standard input to end.
//
// Each mode prints a line once it is ready.
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s; errno %d\n", __LINE__, #holds, errno), _exit(1)))

enum { MIB = 1 << 20 };

static atomic_int is_done, signals_handled;
static char *program;

static uint64_t *filled(size_t bytes, uint64_t seed) {
  uint64_t *words = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(words != MAP_FAILED);
  // Every third run of 64 KiB stays untouched.
  for (size_t at = 0; at < bytes / 8; at += 16)
    if (at / 8192 % 3) words[at] = seed + at;
  return words;
}

static void verify(uint64_t *words, size_t bytes, uint64_t seed) {
  for (size_t at = 0; at < bytes / 8; at += 16) CHECK(words[at] == (at / 8192 % 3 ? seed + at : 0));
}

static void on_signal(int signal) { signals_handled += signal == SIGUSR1; }

static void ready(void) { CHECK(write(1, "ready\n", 6) == 6); }

static void await_end_of_input(void) { CHECK(read(0, &(char){0}, 1) == 0); }

#ifdef __aarch64__
// Keeps a pattern in an SVE register for a while. A system call would zero all but its first 16 bytes.
static void hold_sve_register(void) {
  uint8_t bytes[256] = {0};
  uint64_t length, count = 2000000;
  __asm__ volatile(".arch_extension sve\n dup z7.b, #90\n 1: subs %1, %1, #1\n b.ne 1b\n str z7, [%2]\n rdvl %0, #1"
                   : "=&r"(length), "+r"(count) : "r"(bytes) : "v7", "cc", "memory");
  CHECK(bytes[length - 1] == 90);
}
#endif

// Computes in integer and floating-point registers, and maps and unmaps memory.
static void *compute(void *unused) {
  double first = 0;
  for (uint64_t round = 0; !is_done; round++) {
    uint64_t *words = filled(MIB, round);
    volatile double start = 1;
    double sum = start;
    for (int step = 1; step < 200000; step++) sum = sum * 0.999 + 1.0 / step;
    CHECK(round == 0 ? (first = sum) : sum == first);
#ifdef __aarch64__
    if (getenv("HAS_SVE")) hold_sve_register();
#endif
    verify(words, MIB, round);
    CHECK(munmap(words, MIB) == 0);
  }
  return unused;
}

static void *sleep_briefly(void *unused) {
  CHECK(nanosleep(&(struct timespec){.tv_nsec = 1000000}, 0) == 0);
  return unused;
}

// Starts and ends threads, forks, and programs.
static void *spawn(void *memory) {
  while (!is_done) {
    pthread_t thread;
    CHECK(pthread_create(&thread, 0, sleep_briefly, 0) == 0 && pthread_join(thread, 0) == 0);
    int status, child = fork();
    if (child == 0) verify(memory, 8 * MIB, 7), _exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(posix_spawn(&child, program, 0, 0, (char *[]){program, "exit", 0}, 0) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
  return 0;
}

// Sends signals to one thread, which must handle each exactly once.
static void *send_signals(void *target) {
  for (int sent = 1; !is_done; sent++) {
    CHECK(pthread_kill(*(pthread_t *)target, SIGUSR1) == 0);
    while (signals_handled < sent && !is_done) sleep_briefly(0);
    CHECK(signals_handled <= sent);
  }
  return 0;
}

static void *finish_at_end_of_input(void *unused) {
  await_end_of_input();
  is_done = 1;
  return unused;
}

static void churn(void) {
  uint64_t *memory = filled(8 * MIB, 7);
  pthread_t self = pthread_self(), threads[4];
  void *(*bodies[])(void *) = {compute, spawn, send_signals, finish_at_end_of_input};
  void *arguments[] = {0, memory, &self, 0};
  for (int at = 0; at < 4; at++) CHECK(pthread_create(&threads[at], 0, bodies[at], arguments[at]) == 0);
  ready();
  compute(0);
  for (int at = 0; at < 4; at++) CHECK(pthread_join(threads[at], 0) == 0);
  verify(memory, 8 * MIB, 7);
}

// Waits in `call`, and prints whether input or a signal ended the wait.
static void wait_in(const char *call) {
  uint64_t *memory = filled(16 * MIB, 3);
  sigset_t mask, none;
  sigemptyset(&none), sigemptyset(&mask), sigaddset(&mask, SIGUSR2);
  CHECK(sigprocmask(SIG_SETMASK, &mask, 0) == 0);
  struct pollfd input = {.events = POLLIN};
  struct epoll_event event = {.events = EPOLLIN};
  int epoll = epoll_create1(0);
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &event) == 0);
  fd_set set;
  FD_ZERO(&set);
  FD_SET(0, &set);
  ready();
  long result = !strcmp(call, "read")     ? read(0, &(char){0}, 1)
                : !strcmp(call, "poll")   ? poll(&input, 1, 600000)
                : !strcmp(call, "select") ? select(1, &set, 0, 0, 0)
                : !strcmp(call, "ppoll")  ? ppoll(&input, 1, 0, &none)
                                          : epoll_wait(epoll, &event, 1, 600000);
  CHECK(result == 1 ? signals_handled == 0 : errno == EINTR && signals_handled == 1);
  CHECK(sigprocmask(SIG_SETMASK, 0, &mask) == 0 && sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGUSR1));
  verify(memory, 16 * MIB, 3);
  puts(result == 1 ? "input" : "signal");
}

static void share(void) {
  uint64_t *memory = filled(16 * MIB, 5);
  int is_parent = 1;
  for (int forks = 0; forks < 4 && is_parent; forks++) is_parent = fork() != 0;
  if (is_parent) ready();
  await_end_of_input();
  verify(memory, 16 * MIB, 5);
  for (int status; is_parent && wait(&status) > 0;) CHECK(status == 0);
}

int main(int count, char **words) {
  CHECK(count > 1 && sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, 0) == 0);
  program = words[0];
  const char *mode = words[1];
  if (!strcmp(mode, "churn")) {
    churn();
  } else if (!strcmp(mode, "wait")) {
    wait_in(words[2]);
  } else if (!strcmp(mode, "share")) {
    share();
  } else if (!strcmp(mode, "flood")) {
    ssize_t bytes = atoi(words[2]) * MIB;
    uint64_t *memory = filled(bytes, 1);
    ready();
    CHECK(write(1, memory, bytes) == bytes);
  } else if (!strcmp(mode, "free")) {
    uint64_t *memory = filled(32 * MIB, 9);
    CHECK(madvise(memory + 2 * MIB, 16 * MIB, 8 /* MADV_FREE */) == 0);
    ready();
    await_end_of_input();
    verify(memory, 16 * MIB, 9);
  } else if (strcmp(mode, "exit")) {
    if (!strcmp(mode, "timer")) CHECK(timer_create(CLOCK_MONOTONIC, 0, &(timer_t){0}) == 0);
    if (!strcmp(mode, "aio")) CHECK(syscall(SYS_io_setup, 1, &(unsigned long){0}) == 0);
    ready();
    await_end_of_input();
  }
}
