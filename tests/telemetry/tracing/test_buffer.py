"""The front's queue of finished traces."""

from types import SimpleNamespace

from edge.telemetry.tracing.buffer import TraceBuffer


def test_it_wakes_for_the_first_and_for_a_full_message_and_drops_past_its_bound():
    woken, traces = [], [SimpleNamespace(calls=[], number=number) for number in range(100)]
    buffer = TraceBuffer(lambda: woken.append(buffer.size_bytes >> 10))
    for trace in traces:
        buffer.add(trace, 99 << 10)
    assert (woken[:3], buffer.dropped, buffer.admits()) == ([100, 300, 400], 18, False)
    assert buffer.take() == traces[:3]
    assert [trace for message in iter(buffer.take, []) for trace in message] == traces[3:82]
    assert (buffer.size_bytes, buffer.admits()) == (0, True)
