"""What routes and transports are given."""

from msgspec import Struct

from edge._native.account import Account
from edge.catalog.catalog import Catalog
from edge.core.settings import Settings
from edge.front.access import Access
from edge.front.body_budget import BodyBudget
from edge.front.client_memory import ClientMemory
from edge.front.codec_threads import CodecThreads
from edge.front.cors import Cors
from edge.front.descriptors import Descriptors
from edge.host.credentials import Credentials
from edge.serving.engine import Engine
from edge.telemetry.metrics import Metrics
from edge.telemetry.tracing.tracer import Tracer


class Context(Struct, frozen=True):
    settings: Settings
    engine: Engine
    catalog: Catalog
    credentials: Credentials
    access: Access
    metrics: Metrics
    codec_threads: CodecThreads
    account: Account
    bodies: BodyBudget
    descriptors: Descriptors
    client_memory: ClientMemory
    tracer: Tracer
    #: None without `--cors-origin`.
    cors: Cors | None = None
