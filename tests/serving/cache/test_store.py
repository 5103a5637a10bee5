import pytest
from msgspec.structs import replace

from edge.core.errors import StartupError
from edge.core.inference import InferRequest, RequestedOutput
from edge.core.task import TASK_INPUT
from edge.core.tensors import Tensor
from edge.serving.cache.store import Store, digest
from edge.tools.serve_settings import settle

A, B = Tensor("a", "UINT8", (1, 2), b"12"), Tensor("b", "UINT8", (2,), b"34")
REQUEST = InferRequest("m", "", [A, B], parameters={"k": 1, "j": "x"})


def test_all_that_can_change_an_answer_changes_the_digest():
    changes = [
        {},
        *({"inputs": [replace(A, **each), B]} for each in ({"name": "c"}, {"datatype": "INT8"}, {"shape": (2, 1)})),
        {"inputs": [replace(A, data=b"13"), B]},
        {"inputs": [replace(A, data=b"123"), replace(B, data=b"4")]},
        {"inputs": [A, B, B]},
        *({"inputs": [replace(A, name=TASK_INPUT), B][::order]} for order in (1, -1)),
        *({"outputs": [RequestedOutput("y", classification=top)] * count} for top in (0, 1) for count in (1, 2)),
        *({"parameters": {"k": value, "j": "x"}} for value in (True, 1.0, "1", "\ud800")),
    ]
    assert len({digest(replace(REQUEST, **change)) for change in changes}) == len(changes)


def test_order_encoding_and_scheduling_do_not():
    inputs, parameters = [B, replace(A, data=memoryview(A.data))], {"j": "x", "k": 1}
    other = InferRequest("m", "1", inputs, "id", binary_outputs=True, priority=2, parameters=parameters)
    assert digest(other) == digest(REQUEST)


def test_the_least_recently_used_make_room_and_what_could_never_fit_evicts_nothing():
    store, answer = Store(25_000), [Tensor("y", "UINT8", (10_000,), bytes(10_000))]
    for key in "ab":
        store.put(key, answer)
    store.get("a")
    store.put("c", answer)
    store.put("d", answer * 3)
    assert [store.get(key) for key in "abcd"] == [answer, None, answer, None]
    assert 20_000 < store.size_bytes <= 25_000


def test_a_small_view_does_not_keep_a_large_body_and_a_whole_one_is_not_copied():
    store, body = Store(1 << 20), memoryview(bytes(10_000))
    store.put("a", [replace(A, data=body[:2]), replace(B, data=body[64:])])
    small, whole = store.get("a")
    assert type(small.data) is bytes and whole.data.obj is body.obj


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        *((text, "expected local,size=BYTES") for text in ("redis,host=a", "local", "local,size=0", "local,size=1MB")),
        (f"local,size={2**30}", "at most half of --memory-limit"),
    ],
)
def test_a_cache_that_cannot_be_had_stops_the_start(text, fragment):
    with pytest.raises(StartupError, match=fragment):
        settle((), {"cache_config": text, "memory_limit": 2**30})
