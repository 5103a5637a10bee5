# What the other compiled modules use of native/sockets.pyx.

cpdef Py_ssize_t send_now(int fd, bytes text) except -1
cpdef Py_ssize_t receive_now(int fd, buffer) except -2
