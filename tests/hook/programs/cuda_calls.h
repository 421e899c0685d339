/* What the test programs have in common. They reach the driver by linking to it. */
#pragma once

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "csrc/driver.h"

#define MIB (1ull << 20)
#define CHECK(call) \
    do { \
        int outcome = (call); \
        if (outcome) fprintf(stderr, "%s gave %d\n", #call, outcome), exit(1); \
    } while (0)

CUresult cuCtxSetCurrent(CUcontext);
CUresult cuModuleGetFunction(CUfunction *, CUmodule, const char *);

static inline void start_cuda(void) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
}

static inline void die_with_parent(void) { prctl(PR_SET_PDEATHSIG, SIGKILL); }
