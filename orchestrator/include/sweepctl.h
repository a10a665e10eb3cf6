/* Mark the regions of a C, C++ or CUDA program that `sweepctl measure` and sweeps should measure.
 *
 *     cudaDeviceSynchronize();  sweepctl_begin("solve");
 *     ...
 *     cudaDeviceSynchronize();  sweepctl_end("solve");  sweepctl_count("steps", 1000);
 *
 * Compile with -I$(sweepctl measure --include-dir). Nothing is linked, and outside sweepctl the calls do nothing.
 * Under a strict -std=c99 or c11, include this file first or define _POSIX_C_SOURCE as 200809L.
 */
#ifndef SWEEPCTL_H
#define SWEEPCTL_H

#if defined(__STRICT_ANSI__) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static inline void sweepctl_send_(const char *kind, double value, const char *name) {
    const char *path = getenv("SWEEPCTL_MARKS");
    char line[320];
    int fd = path ? open(path, O_WRONLY | O_NONBLOCK) : -1;
    if (fd < 0) return;
    int length = snprintf(line, sizeof line, "%s %.17g %.200s\n", kind, value, name);
    for (int i = 0; i < length - 1; i++) {
        if (line[i] == ',') line[i] = '.'; /* a locale's decimal comma */
        if (line[i] == '\n') line[i] = ' ';
    }
    fcntl(fd, F_SETFL, 0);
    ssize_t written = write(fd, line, (size_t)length);
    (void)written;
    close(fd);
}

static inline double sweepctl_now_(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline void sweepctl_begin(const char *name) { sweepctl_send_("begin", sweepctl_now_(), name); }
static inline void sweepctl_end(const char *name) { sweepctl_send_("end", sweepctl_now_(), name); }

/* Add to a metric, such as the units of work done. */
static inline void sweepctl_count(const char *name, double amount) { sweepctl_send_("metric", amount, name); }

#endif
