/* The simulated NVML. A device handle is the address of its card. */
#pragma once

#include "abi/nvml.h"
#include "sim/node.h"

nvmlReturn_t find_card(nvmlDevice_t, struct card **);
unsigned long long read_fault(const struct card *, const char *kind); /* 0 if it has none */

#define CARD \
    struct card *card; \
    nvmlReturn_t found = find_card(device, &card); \
    if (found != NVML_SUCCESS) return found
