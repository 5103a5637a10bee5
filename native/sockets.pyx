"""Reads and writes of plain sockets that go around the loop's transports, whose callbacks cost a tenth of a small call.

Whatever is unusual, such as the end of the input, an error or a full socket, is left for the transport to meet.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint32_t
from posix.unistd cimport close


cdef extern from "<sys/socket.h>":
    enum:
        MSG_DONTWAIT, MSG_NOSIGNAL

    ssize_t send(int fd, const void *data, size_t size, int flags)
    ssize_t recv(int fd, void *data, size_t size, int flags)


cdef extern from "<sys/epoll.h>":
    enum:
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN

    struct epoll_event:
        uint32_t events
        int fd "data.fd"

    int epoll_create1(int flags)
    int epoll_ctl(int epoll_fd, int operation, int fd, epoll_event *event)
    int epoll_wait(int epoll_fd, epoll_event *events, int most, int timeout_ms)


cpdef Py_ssize_t send_now(int fd, bytes text) except -1:
    """How many bytes a socket takes at once. An error counts as none."""
    return max(0, send(fd, <const char *>text, len(text), MSG_DONTWAIT | MSG_NOSIGNAL))


cpdef Py_ssize_t receive_now(int fd, buffer) except -2:
    """How many bytes were read into the buffer: -1 if none has come, and 0 at the end of the input or an error."""
    cdef Py_buffer view
    PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE)
    cdef ssize_t size = recv(fd, view.buf, view.len, MSG_DONTWAIT)
    cdef bint has_failed = size < 0 and errno != EAGAIN and errno != EINTR
    PyBuffer_Release(&view)
    return 0 if has_failed else size


@cython.final
cdef class ReadySet:
    """Sockets that are watched as one. Have the loop call `run` whenever `fd` is readable."""

    cdef readonly int fd
    cdef dict callbacks

    def __cinit__(self):
        self.fd, self.callbacks = epoll_create1(EPOLL_CLOEXEC), {}
        if self.fd < 0:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close(self.fd)

    def add(self, int fd, callback):
        """Returns whether there was room."""
        cdef epoll_event event
        event.events, event.fd = EPOLLIN, fd
        if epoll_ctl(self.fd, EPOLL_CTL_ADD, fd, &event):
            return False
        self.callbacks[fd] = callback
        return True

    def discard(self, int fd, callback):
        """Does nothing if the socket has been closed and its number given to another."""
        if self.callbacks.get(fd) == callback:
            del self.callbacks[fd]
            epoll_ctl(self.fd, EPOLL_CTL_DEL, fd, NULL)

    def run(self):
        cdef epoll_event events[64]
        cdef int index
        for index in range(epoll_wait(self.fd, events, 64, 0)):
            if (callback := self.callbacks.get(events[index].fd)) is not None:
                callback()
