/* Prints the share's size, and what asking for 2 GiB gives by each route to the allocator. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "cuda_calls.h"

int main(void) {
    size_t free, total;
    CUdeviceptr address;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *routes[6] = {cuMemAlloc_v2};
    start_cuda();
    routes[1] = dlsym(driver, "cuMemAlloc_v2");
    routes[2] = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    routes[3] = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    CHECK(cuGetProcAddress("cuMemAlloc", &routes[4], 11030, 0));
    /* The CUDA runtime's way: one dlsym, which it then asks for itself. */
    __typeof__(&cuGetProcAddress_v2) look_up = dlsym(driver, "cuGetProcAddress_v2");
    CHECK(look_up("cuGetProcAddress", (void **)&look_up, 12000, 0, NULL));
    CHECK(look_up("cuMemAlloc", &routes[5], 13000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, NULL));
    CHECK(cuMemGetInfo_v2(&free, &total));
    printf("%llu MiB:", total / MIB);
    for (int i = 0; i < 6; i++) {
        CUresult result = ((__typeof__(&cuMemAlloc_v2))routes[i])(&address, 2048 * MIB);
        if (result == CUDA_SUCCESS) CHECK(cuMemFree_v2(address));
        printf(" %d", result);
    }
    return puts("") < 0;
}
