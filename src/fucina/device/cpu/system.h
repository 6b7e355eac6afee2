// What the pool needs of an operating system: threads, a place for them to sleep, and a clock.
#pragma once

#include <stdbool.h>
#include <stdlib.h>

enum { STACK_BYTES = 8 << 20 };

static void serve(void *argument); // What each thread runs.

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

typedef HANDLE Thread;

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
} Monitor;

static unsigned __stdcall enter_thread(void *argument) {
    serve(argument);
    return 0;
}

static bool start_thread(Thread *thread, void *argument) {
    *thread = (HANDLE)_beginthreadex(NULL, STACK_BYTES, enter_thread, argument,
                                     STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return *thread != NULL;
}

static void join_thread(Thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static void yield_thread(void) { SwitchToThread(); }

static void open_monitor(Monitor *monitor) {
    InitializeSRWLock(&monitor->lock);
    InitializeConditionVariable(&monitor->wake);
}

static void close_monitor(Monitor *monitor) { (void)monitor; }
static void lock(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static void unlock(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static void wake_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->wake); }

static void sleep_in(Monitor *monitor) {
    SleepConditionVariableSRW(&monitor->wake, &monitor->lock, INFINITE, 0);
}

static double now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

static void *allocate(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static void release(void *memory) { _aligned_free(memory); }

#else

#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_t Thread;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Monitor;

static void *enter_thread(void *argument) {
    serve(argument);
    return NULL;
}

static bool start_thread(Thread *thread, void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    const int error = pthread_create(thread, &attributes, enter_thread, argument);
    pthread_attr_destroy(&attributes);
    return !error;
}

static void join_thread(Thread thread) { pthread_join(thread, NULL); }
static void yield_thread(void) { sched_yield(); }

static void open_monitor(Monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->wake, NULL);
}

static void close_monitor(Monitor *monitor) {
    pthread_cond_destroy(&monitor->wake);
    pthread_mutex_destroy(&monitor->lock);
}

static void lock(Monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
static void unlock(Monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
static void wake_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->wake); }
static void sleep_in(Monitor *monitor) { pthread_cond_wait(&monitor->wake, &monitor->lock); }

static double now(void) {
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time); // Its monotonic clock counts whole microseconds.
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void *allocate(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

static void release(void *memory) { free(memory); }

#endif
