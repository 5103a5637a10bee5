"""Passes messages between the front and one worker through shared memory, with no system call unless one sleeps."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp.atomic cimport atomic
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events, revents
    short POLLIN
    int ppoll(pollfd *fds, int count, const timespec *timeout, void *signals)


cdef extern from "<sched.h>" nogil:
    int sched_getcpu()
    int sched_yield()


cdef extern from "<sys/eventfd.h>":
    int EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned value, int flags)
    int eventfd_read(int fd, uint64_t *value)
    int eventfd_write(int fd, uint64_t value)


cdef extern from "channel.h":
    const uint32_t BOX_BYTES
    void relax() nogil

    cppclass Box "Mailbox::Box":
        atomic[uint32_t] number, size
        char *data

    cppclass Mailbox:
        Box *boxes
        atomic[uint32_t] reader_core


CHANNEL_BYTES = 2 * sizeof(Mailbox)


def create_bell():
    """An eventfd, which Python lacks where it was built against an old C library."""
    cdef int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


cdef double now_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


@cython.final
cdef class Channel:
    """One side's end. It borrows its descriptors: the memory, and the bell that wakes each side.

    Nothing that the other side writes can make it block or read outside the memory.
    """

    cdef Mailbox *memory
    cdef Mailbox *inbox
    cdef Mailbox *outbox
    cdef uint32_t posted, taken
    cdef int peer_bell
    cdef readonly int bell

    def __cinit__(self, int memory_fd, int front_bell, int worker_bell, *, bint is_front):
        cdef void *memory = mmap(NULL, CHANNEL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0)
        if memory == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.memory = <Mailbox *>memory
        self.inbox, self.outbox = self.memory + is_front, self.memory + (not is_front)
        self.bell, self.peer_bell = (front_bell, worker_bell) if is_front else (worker_bell, front_bell)

    def __dealloc__(self):
        if self.memory:
            munmap(self.memory, 2 * sizeof(Mailbox))

    def post(self, bytes message not None, /):
        """False if it does not fit: its turn is then marked, and the caller must send it on the socket."""
        cdef uint32_t size = len(message) if len(message) <= BOX_BYTES else 0
        self.posted += 1
        cdef Box *box = &self.outbox.boxes[self.posted % 2]
        memcpy(box.data, <const char *>message, size)
        box.size.store(size)
        box.number.store(self.posted)
        if not self.outbox.reader_core.load():
            eventfd_write(self.peer_bell, 1)  # It fails only if the count is full, and then the bell rings anyway.
        return size != 0

    def take(self):
        """A copy of the next message, or None. It is empty if the message is on the socket, until `skip` is called."""
        if not self.has_message():
            return None
        cdef Box *box = &self.inbox.boxes[(self.taken + 1) % 2]
        cdef uint32_t size = box.size.load()
        if size > BOX_BYTES:
            raise ValueError("it is longer than its box")
        self.taken += size != 0
        return PyBytes_FromStringAndSize(box.data, size)

    def skip(self):
        self.taken += 1

    @property
    def peer_is_awake_elsewhere(self):
        """The other side needs no waking, and is not waiting for this core. It is only a hint."""
        return self.outbox.reader_core.load() not in (0, <uint32_t>sched_getcpu() + 1)

    def poll(self, double for_s, bint yields, /):
        """Spins until a message comes (True) or the time is up. From now until `arm`, this side's bell is not rung.

        If it `yields`, any other thread that wants the core gets it meanwhile.
        """
        cdef double until = now_s() + for_s
        cdef uint32_t turns = 0
        with nogil:
            self.inbox.reader_core.store(sched_getcpu() + 1)
            while not self.has_message() and now_s() < until:
                relax()
                turns += 1
                if yields and turns % 16 == 1:
                    sched_yield()
        return self.has_message()

    cpdef arm(self):
        """Has the bell rung for each message from now on. Look for earlier ones after this, never before."""
        self.inbox.reader_core.store(0)

    cpdef clear_bell(self):
        """Look for messages after this, never before."""
        cdef uint64_t rings
        eventfd_read(self.bell, &rings)

    def wait(self, int socket_fd, double timeout_s=-1, /):
        """Sleeps until there is a message or the socket can be read (True), or for the timeout, if there is one."""
        cdef pollfd[2] fds = [pollfd(self.bell, POLLIN, 0), pollfd(socket_fd, POLLIN, 0)]
        cdef timespec timeout = timespec(<long>timeout_s, <long>(timeout_s % 1 * 1e9))
        cdef int ready = 1
        self.arm()
        while ready and not (self.has_message() or fds[1].revents):
            with nogil:
                ready = ppoll(fds, 2, &timeout if timeout_s >= 0 else NULL, NULL)
            PyErr_CheckSignals()
            if fds[0].revents:
                self.clear_bell()
        self.inbox.reader_core.store(sched_getcpu() + 1)
        return ready != 0

    cdef bint has_message(self) noexcept nogil:
        cdef uint32_t number = self.taken + 1
        return self.inbox.boxes[number % 2].number.load() == number
