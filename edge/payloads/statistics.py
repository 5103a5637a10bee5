"""What has become of the calls that were selected for one processor."""

from msgspec import Struct


class ProcessorStatistics(Struct, frozen=True):
    #: Unique in a server, and free of credentials and paths.
    label: str
    #: Processed without an error; for a receiver, accepted by it.
    delivered_calls: int
    #: Lost for want of room, in the buffer or on disk.
    dropped_calls: int
    #: The processor raised, crashed or hung on them, or the receiver refused them.
    failed_calls: int
    buffered_calls: int
    buffered_bytes: int
    restarts: int
    #: On disk, waiting for a receiver.
    spooled_bytes: int = 0
