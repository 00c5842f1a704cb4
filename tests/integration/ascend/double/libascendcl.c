/* Stands in for CANN's physical memory, against the real acl_rt.h and with its documented rules.
 * An allocation is a memfd, whose last page lists the pids that may import it. A shareable handle
 * names the exporter's descriptor, and so is worth nothing once that process has gone. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "acl/acl.h"
#include "acl/error_codes/rt_error_codes.h"

enum { GRANULARITY = 2 << 20, PIDS = 1024, LIST = PIDS * sizeof(int32_t), HOST_PID = 1000000 };
enum { MOST_RANGES = 1024, INVALID = ACL_ERROR_RT_PARAM_INVALID };

static struct { void *address; size_t size; } ranges[MOST_RANGES];
static bool has_device;

static size_t size_of(int fd) {
    struct stat file;
    return fstat(fd, &file) ? 0 : file.st_size - LIST;
}

static size_t *range_at(void *address) {
    for (int at = 0; at < MOST_RANGES; at++)
        if (ranges[at].address == address) return &ranges[at].size;
    return NULL;
}

static bool is_hbm(const aclrtPhysicalMemProp *prop) {
    return prop->handleType == ACL_MEM_HANDLE_TYPE_NONE && prop->memAttr == ACL_HBM_MEM_HUGE &&
           prop->allocationType == ACL_MEM_ALLOCATION_TYPE_PINNED && !prop->reserve &&
           prop->location.type == ACL_MEM_LOCATION_TYPE_DEVICE && prop->location.id < 4;
}

aclError aclInit(const char *config) { return config ? INVALID : 0; }

aclError aclrtSetDevice(int32_t device) { return (has_device = device < 4) ? 0 : INVALID; }

aclError aclrtDeviceGetBareTgid(int32_t *pid) {
    *pid = HOST_PID + getpid(); /* as in a container */
    return 0;
}

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *prop,
                                          aclrtMemGranularityOptions option, size_t *granularity) {
    *granularity = GRANULARITY;
    return is_hbm(prop) && option == ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED ? 0 : INVALID;
}

aclError aclrtMallocPhysical(aclrtDrvMemHandle *handle, size_t size,
                             const aclrtPhysicalMemProp *prop, uint64_t flags) {
    if (!has_device || !is_hbm(prop) || flags || size % GRANULARITY) return INVALID;
    int fd = size > 8ul << 30 ? -1 : memfd_create("npu", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size + LIST)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    void *start = mmap(NULL, GRANULARITY, PROT_WRITE, MAP_SHARED, fd, 0);
    munmap(memset(start, 0xff, GRANULARITY), GRANULARITY); /* new memory is not zeroed */
    *handle = (void *)(intptr_t)fd;
    return 0;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) { return close((intptr_t)handle) ? INVALID : 0; }

aclError aclrtMemExportToShareableHandle(aclrtDrvMemHandle handle, aclrtMemHandleType type,
                                         uint64_t flags, uint64_t *shareable) {
    *shareable = (uint64_t)getpid() << 32 | (intptr_t)handle;
    return type == ACL_MEM_HANDLE_TYPE_NONE && flags == ACL_RT_VMM_EXPORT_FLAG_DEFAULT ? 0 : INVALID;
}

aclError aclrtMemSetPidToShareableHandle(uint64_t shareable, int32_t *pid, size_t count) {
    int fd = (uint32_t)shareable;
    if (shareable >> 32 != (uint64_t)getpid() || count != 1) return INVALID;
    return pwrite(fd, pid, sizeof *pid, size_of(fd) + *pid % PIDS * sizeof *pid) < 0 ? INVALID : 0;
}

aclError aclrtMemImportFromShareableHandle(uint64_t shareable, int32_t device,
                                           aclrtDrvMemHandle *handle) {
    char path[64];
    int32_t exporter = shareable >> 32, pid = HOST_PID + getpid(), listed = 0;
    snprintf(path, sizeof path, "/proc/%d/fd/%u", exporter, (uint32_t)shareable);
    int fd = exporter == getpid() || device >= 4 ? -1 : open(path, O_RDWR | O_CLOEXEC);
    *handle = (void *)(intptr_t)fd;
    if (pread(fd, &listed, sizeof pid, size_of(fd) + pid % PIDS * sizeof pid) < 0 || listed != pid)
        return ACL_ERROR_RT_DRV_INTERNAL_ERROR;
    return 0;
}

aclError aclrtReserveMemAddress(void **address, size_t size, size_t alignment, void *expected,
                                uint64_t flags) {
    if (alignment || expected || flags != 1) return INVALID;
    *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int at = 0; at < MOST_RANGES; at++)
        if (!ranges[at].address) {
            ranges[at].address = *address, ranges[at].size = size;
            return 0;
        }
    return ACL_ERROR_RT_MEMORY_ALLOCATION;
}

aclError aclrtMapMem(void *address, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags) {
    int fd = (intptr_t)handle;
    if (offset || flags || !range_at(address) || size != size_of(fd)) return INVALID;
    return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != address;
}

aclError aclrtUnmapMem(void *address) {
    size_t *size = range_at(address);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    return size && mmap(address, *size, PROT_NONE, flags, -1, 0) == address ? 0 : INVALID;
}

aclError aclrtReleaseMemAddress(void *address) {
    for (int at = 0; at < MOST_RANGES; at++)
        if (ranges[at].address == address) {
            ranges[at].address = NULL;
            return munmap(address, ranges[at].size) ? INVALID : 0;
        }
    return INVALID;
}

aclError aclrtHostRegisterV2(void *address, uint64_t size, uint32_t flag) {
    return address && size && flag == ACL_HOST_REG_PINNED ? 0 : INVALID;
}
