/* Stands in for libcuda's virtual memory management, over memfds, with cuda.h's rules and codes. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, GRANULARITY = 2 << 20 };

struct location { int type, id; };
struct prop { int type, handle_types; struct location location; void *win32; uint64_t flags; };
struct access { struct location location; int flags; };

static int is_shareable(const struct prop *prop) {
    return prop->type == 1 && prop->handle_types == 1 && prop->location.type == 1 &&
           !prop->win32 && !prop->flags;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY   ? "CUDA_ERROR_OUT_OF_MEMORY"
            : status == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED"
                                      : "CUDA_ERROR_INVALID_VALUE";
    return 0;
}

int cuMemGetAllocationGranularity(size_t *granularity, const struct prop *prop, int option) {
    *granularity = GRANULARITY;
    return is_shareable(prop) && option <= 1 ? 0 : INVALID_VALUE;
}

int cuMemCreate(uint64_t *handle, size_t size, const struct prop *prop, uint64_t flags) {
    if (getenv("QUEUED_CANNOT_SHARE")) return NOT_SUPPORTED;
    if (!is_shareable(prop) || flags || !size || size % GRANULARITY) return INVALID_VALUE;
    if (size > 16ul << 30) return OUT_OF_MEMORY;
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(fd, size)) return OUT_OF_MEMORY;
    void *start = mmap(NULL, GRANULARITY, PROT_WRITE, MAP_SHARED, fd, 0);
    munmap(memset(start, 0xff, GRANULARITY), GRANULARITY); /* new memory is not zeroed */
    *handle = fd;
    return 0;
}

int cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags) {
    return type != 1 || flags || (*fd = dup(handle)) < 0 ? INVALID_VALUE : 0;
}

int cuMemImportFromShareableHandle(uint64_t *handle, void *fd, int type) {
    return type != 1 || (int)(*handle = dup((intptr_t)fd)) < 0 ? INVALID_VALUE : 0;
}

int cuMemRelease(uint64_t handle) { return close(handle) ? INVALID_VALUE : 0; }

int cuMemAddressReserve(void **address, size_t size, size_t alignment, void *hint, uint64_t flags) {
    *address = mmap(hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return alignment || flags || *address == MAP_FAILED ? INVALID_VALUE : 0;
}

/* All of an allocation, and with no access as yet. */
int cuMemMap(void *address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
    struct stat file;
    if (offset || flags || fstat(handle, &file) || (size_t)file.st_size != size) return INVALID_VALUE;
    return mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) != address;
}

int cuMemSetAccess(void *address, size_t size, const struct access *access, size_t count) {
    if (count != 1 || access->location.type != 1 || access->flags != 3) return INVALID_VALUE;
    return mprotect(address, size, PROT_READ | PROT_WRITE) ? INVALID_VALUE : 0;
}

int cuMemUnmap(void *address, size_t size) {
    return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != address;
}

int cuMemAddressFree(void *address, size_t size) { return munmap(address, size) ? INVALID_VALUE : 0; }

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
    return address && size && flags == 1 ? 0 : INVALID_VALUE;
}
