/* Stands in for libcuda, whose start gives the status in DRIVER_STATUS. */
#include <stdlib.h>

int cuInit(unsigned flags) { return atoi(getenv("DRIVER_STATUS")); }

int cuGetErrorName(int status, const char **name) {
    *name = status == 999 ? "CUDA_ERROR_UNKNOWN" : NULL;
    return *name == NULL;
}
