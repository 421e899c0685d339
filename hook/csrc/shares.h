/* The container's shares, by physical GPU. */
#pragma once

#include <sys/types.h>
#include <time.h>

#include "dra_hook/formats.h"
#include "driver.h"

#define MIB (1ull << 20)
#define PAGE (2 * MIB) /* the driver takes memory from the card in these */
#define MAX_BYTES (1ull << 46)
enum { MAX_DEVICES = 64 };

/* For words that other threads or processes change. Sequentially consistent, as ledger.c relies on. */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_SEQ_CST)
#define SWAP_IF(place, seen, value) \
    __atomic_compare_exchange_n(&(place), &(seen), value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

struct share {
    struct limits limits;
    struct ledger *ledger;
    struct slot *slot; /* this process's, once it has joined */
    char *ledger_path;
    int file;
    dev_t file_device;
    ino_t file_inode;
    struct share *next; /* on the same GPU, in path order */
};

struct gpu {
    struct share *shares;
    uint64_t limit;
    bool whole, swap, joined;
    int64_t credit; /* launches that this process has paid for */
    struct gpu *next;
};

/* Each gives NULL for a GPU with no limit. They fail where a limit should apply and can't. */
CUresult gpu_of_device(CUdevice, struct gpu **);
CUresult current_gpu(struct gpu **);
CUresult gpu_of_uuid(const char *, struct gpu **);

int device_count(void);
CUdevice device_of_stream(CUstream);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Holds a mutex to the end of the block. A forked child starts with all of them free. */
enum lock { CONTEXTS_LOCK, STORES_LOCK, SLOTS_LOCK, RECORDS_LOCK, LOCK_COUNT }; /* taken in this order */
enum lock take_lock(enum lock);
void drop_lock(enum lock *);
#define LOCKED(which) __attribute__((cleanup(drop_lock))) enum lock held_##which = take_lock(which)

/* A forked child holds none of its parent's memory. */
void forget_records(void);
void forget_stores(void);

static inline uint64_t time_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline uint64_t epoch_ns(void) { return time_ns(CLOCK_REALTIME); }

/* Sizes too large for any card stay too large, and never wrap around. */
static inline uint64_t round_up(uint64_t bytes, uint64_t step) {
    return bytes > MAX_BYTES ? MAX_BYTES : (bytes + step - 1) / step * step;
}

static inline uint64_t times(uint64_t a, uint64_t b) {
    return __builtin_mul_overflow(a, b, &a) || a > MAX_BYTES ? MAX_BYTES : a;
}
