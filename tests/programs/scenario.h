// Checks, and the main function of a program that holds several named scenarios.
// What a scenario prints on stdout must be the same bare and behind the proxy.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "%s:%d: failed: %s (errno: %m)\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                                     \
        }                                                                                 \
    } while (0)

// Prints how a call ended: "WHAT: ok", or the name of its errno.
static inline void report(const char *what, int succeeded)
{
    printf("%s: %s\n", what, succeeded ? "ok" : strerrorname_np(errno));
}

// Lets the test look at this process, until it sends a line or closes stdin.
static inline void wait_for_test(void)
{
    puts("waiting");
    getchar();
}

static inline void expect_success_of(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(status == 0);
}

static inline void set_soft_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value;
    CHECK(setrlimit(resource, &limit) == 0);
}

static inline void finish(void)
{
    puts("done");
    exit(0);
}

struct scenario {
    const char *name;
    void (*run)(void);
};

// The table ends with an empty entry.
static inline int run_scenario(int argc, char **argv, const struct scenario *scenarios)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (const struct scenario *scenario = scenarios; scenario->name; scenario++) {
        if (argc == 2 && strcmp(argv[1], scenario->name) == 0) {
            scenario->run();
            finish();
        }
    }
    fprintf(stderr, "%s takes one of:\n", argv[0]);
    for (; scenarios->name; scenarios++)
        fprintf(stderr, "  %s\n", scenarios->name);
    return 2;
}
