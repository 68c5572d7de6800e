/* A machine whose disk fails and whose clocks jump, for LD_PRELOAD. driver.py scripts it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "state.h"

static volatile State *state;

__attribute__((constructor)) static void map_state(void) {
    int file = open(getenv("STANDIN_DRIVER"), O_RDONLY);
    state = mmap(0, sizeof(State), PROT_READ, MAP_SHARED, file, 0);
    close(file);
}

static int is_on_disk(int descriptor) {
    char link[64], path[1024] = "";
    sprintf(link, "/proc/self/fd/%d", descriptor);
    readlink(link, path, sizeof path - 1);
    return !strncmp(path, (char *)state->disk, strlen((char *)state->disk));
}

ssize_t write(int descriptor, const void *data, size_t size) {
    static ssize_t (*real)(int, const void *, size_t);
    if (!real) real = dlsym(RTLD_NEXT, "write");
    if (!state || !state->disk_fault || !is_on_disk(descriptor)) return real(descriptor, data, size);
    while (state->disk_fault < 0) usleep(5000);
    int fault = state->disk_fault;
    if (!fault) return real(descriptor, data, size);
    /* A disk that fills up takes part of a write without complaint, and refuses the rest. */
    if (fault == ENOSPC && size > 400) return real(descriptor, data, size - 400);
    errno = fault;
    return -1;
}

int clock_gettime(clockid_t id, struct timespec *t) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(id, t);
    if (state && id == CLOCK_REALTIME) t->tv_sec += (time_t)(state->clock_offset_s + state->slept_s);
    if (state && id == CLOCK_BOOTTIME) t->tv_sec += (time_t)state->slept_s;
    return result;
}
