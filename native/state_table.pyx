"""The shared-memory table of child processes: one row each, read and written without locks.

A row takes a page of its own, and a child maps only that page. Times are seconds on `time.monotonic`; 0 is never.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.signal cimport SIGKILL
from libc.stdint cimport int64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stat cimport fstat, struct_stat


cdef extern from "<unistd.h>":
    int getpagesize()


cdef extern from "<sys/prctl.h>":
    int PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG
    int prctl(int option, unsigned long value)


cdef extern from "sealed_memory.h":
    int open_sealed_memory(const char *name, int64_t size_bytes)


cdef extern from "state_table.h":
    enum Field:
        PID, STATE, DEVICE, HAS_LOADED, RECOVERING_SINCE, RECALLED_RUN, HEARTBEAT, BUSY_SINCE, RUNS_BEGUN, MEMORY_BYTES
        LOAD_LIMIT, ALLOWANCE, LOAD_PEAK, APPLIED, TAKEN

    cppclass RowData:
        int64_t get(Field field)
        void set(Field field, int64_t value)
        bint has_died()
        void forget_life()

    int64_t monotonic_ns()
    int start_beating(RowData *row)


ROW_BYTES = getpagesize()
cdef tuple DEVICE_KINDS = ("", "cpu", "cuda", "tensorrt")


def die_with_parent():
    """Has the kernel kill this process when the thread that started it ends, however that happens."""
    if prctl(PR_SET_PDEATHSIG, SIGKILL):
        PyErr_SetFromErrno(OSError)


def adopt_orphans():
    """Makes this process the parent of any descendant that loses its own, in place of init. It must reap them."""
    if prctl(PR_SET_CHILD_SUBREAPER, 1):
        PyErr_SetFromErrno(OSError)


def create_sealed_memory(str name not None, int64_t size_bytes):
    """The descriptor of an anonymous file that can grow but never shrink. It is closed on exec."""
    cdef int fd = open_sealed_memory(name.encode(), size_bytes)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


cdef class Row:
    cdef RowData *data
    cdef bint beating
    cdef readonly int index

    def __cinit__(self, int table_fd, int index):
        cdef struct_stat status
        cdef int64_t offset = <int64_t>index * getpagesize()
        if fstat(table_fd, &status):
            PyErr_SetFromErrno(OSError)
        if not 0 <= offset <= status.st_size - getpagesize():
            raise IndexError(f"the state table has no row {index}")
        cdef void *page = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED, table_fd, offset)
        if page == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.data = <RowData *>page
        self.index = index

    def __dealloc__(self):
        if self.data and not self.beating:
            munmap(self.data, getpagesize())

    # The supervisor's fields.

    @property
    def pid(self):
        return self.data.get(PID)

    @pid.setter
    def pid(self, int64_t value):
        self.data.set(PID, value)

    @property
    def state(self):
        return self.data.get(STATE)

    @state.setter
    def state(self, int64_t value):
        self.data.set(STATE, value)

    @property
    def device(self):
        cdef int64_t word = self.data.get(DEVICE)
        kind = DEVICE_KINDS[word & 3]
        return f"{kind}:{word >> 2}" if word & 2 else kind

    @device.setter
    def device(self, str value):
        kind, _, number = value.partition(":")
        self.data.set(DEVICE, DEVICE_KINDS.index(kind) | int(number or 0) << 2)

    @property
    def has_loaded(self):
        return self.data.get(HAS_LOADED) != 0

    @has_loaded.setter
    def has_loaded(self, bint value):
        self.data.set(HAS_LOADED, value)

    @property
    def recovering_since(self):
        return self.data.get(RECOVERING_SINCE) / 1e9

    @recovering_since.setter
    def recovering_since(self, double value):
        self.data.set(RECOVERING_SINCE, <int64_t>(value * 1e9))

    @property
    def load_limit_bytes(self):
        """The child exits if it grows by more. 0 is no limit."""
        return self.data.get(LOAD_LIMIT)

    @load_limit_bytes.setter
    def load_limit_bytes(self, int64_t value):
        self.data.set(LOAD_LIMIT, value)

    @property
    def allowance_bytes(self):
        """What a worker may take for its runs. It follows that from its next batch, and ignores 0."""
        return self.data.get(ALLOWANCE)

    @allowance_bytes.setter
    def allowance_bytes(self, int64_t value):
        self.data.set(ALLOWANCE, value)

    def recall_run(self, int64_t number):
        """Asks the child to skip its run of this number. It may be too late."""
        self.data.set(RECALLED_RUN, number)

    def clear_child(self):
        """Forgets what a child wrote. Only for a row whose child is gone."""
        for field in (HEARTBEAT, BUSY_SINCE, RUNS_BEGUN, RECALLED_RUN, MEMORY_BYTES):
            self.data.set(field, 0)
        for field in (LOAD_LIMIT, ALLOWANCE, LOAD_PEAK, APPLIED, TAKEN):
            self.data.set(field, 0)
        self.data.forget_life()

    # The child's fields.

    @property
    def heartbeat(self):
        return self.data.get(HEARTBEAT) / 1e9

    @property
    def has_died(self):
        """Set by the kernel, sooner than the exit can be seen."""
        return self.data.has_died()

    @property
    def busy_since(self):
        return self.data.get(BUSY_SINCE) / 1e9

    @property
    def runs_begun(self):
        return self.data.get(RUNS_BEGUN)

    @property
    def memory_bytes(self):
        return self.data.get(MEMORY_BYTES)

    @property
    def load_peak_bytes(self):
        """The most that it had grown by while it had a load limit."""
        return self.data.get(LOAD_PEAK)

    @property
    def applied_bytes(self):
        """The allowance in force."""
        return self.data.get(APPLIED)

    @applied_bytes.setter
    def applied_bytes(self, int64_t value):
        self.data.set(APPLIED, value)

    @property
    def taken_bytes(self):
        """What its runs have left it with, in private memory."""
        return self.data.get(TAKEN)

    @taken_bytes.setter
    def taken_bytes(self, int64_t value):
        self.data.set(TAKEN, value)

    def start_heartbeat(self):
        self.data.set(HEARTBEAT, monotonic_ns())
        cdef int error = start_beating(self.data)
        if error:
            raise OSError(error, "cannot start the heartbeat thread")
        self.beating = True

    def begin_run(self):
        """Returns whether the run is still wanted."""
        self.data.set(BUSY_SINCE, monotonic_ns())
        self.data.set(RUNS_BEGUN, self.data.get(RUNS_BEGUN) + 1)
        return self.data.get(RUNS_BEGUN) != self.data.get(RECALLED_RUN)

    def continue_run(self):
        """The batch needs another run of the model, and the watchdog's clock starts again for it."""
        self.data.set(BUSY_SINCE, monotonic_ns())

    def end_run(self):
        self.data.set(BUSY_SINCE, 0)
