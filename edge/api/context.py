"""What routes and transports are given."""

from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from edge.api.access import Access
from edge.serving.catalog import Catalog
from edge.serving.engine import Engine
from edge.settings import Settings
from edge.telemetry.metrics import Metrics

#: Bodies and replies above this are decoded, encoded and compressed off the event loop.
LARGE_BYTES = 64 * 1024


class Context(Struct, frozen=True):
    settings: Settings
    engine: Engine
    catalog: Catalog
    access: Access
    metrics: Metrics
    #: For large bodies and replies. Nothing that waits on a disk or a network belongs here.
    codec_threads: ThreadPoolExecutor
