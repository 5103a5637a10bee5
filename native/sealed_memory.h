// Anonymous shared memory, by system call. A Python that was built against an old C library, as conda-forge's is, has
// neither memfd_create nor the seals, and its compilers' headers may lack them too. The numbers are the kernel's ABI.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

// The descriptor, or -1 with errno set.
inline int open_sealed_memory(const char *name, int64_t size_bytes) {
    constexpr unsigned CLOSE_ON_EXEC = 1, ALLOW_SEALING = 2;
    constexpr int ADD_SEALS = 1033, SEAL_SHRINK = 2;
    int fd = int(syscall(SYS_memfd_create, name, CLOSE_ON_EXEC | ALLOW_SEALING));
    if (fd < 0 || (ftruncate(fd, size_bytes) == 0 && fcntl(fd, ADD_SEALS, SEAL_SHRINK) == 0)) return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}
