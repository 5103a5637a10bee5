"""What routes and transports are given."""

from msgspec import Struct

from edge.api.access import Access
from edge.api.codec_threads import CodecThreads
from edge.serving.catalog import Catalog
from edge.serving.engine import Engine
from edge.settings import Settings
from edge.telemetry.metrics import Metrics


class Context(Struct, frozen=True):
    settings: Settings
    engine: Engine
    catalog: Catalog
    access: Access
    metrics: Metrics
    codec_threads: CodecThreads
