/* What the hook needs from the dynamic loader, on glibc and on musl. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>

/* Weak, so that the hook needs nothing but libc: some images have no libdl, and musl has no dlvsym.
 * A program that has loaded a CUDA driver has all three.
 */
#pragma weak dlerror
#pragma weak dlopen
#pragma weak dlvsym

/* May run before a sanitizer's runtime is ready. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

typedef void *dlsym_function(void *, const char *);

dlsym_function *real_dlsym(void);
bool loaded_before_hook(const void *address);
