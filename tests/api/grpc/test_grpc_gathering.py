import asyncio

from edge.api.grpc.gathering import EMPTY_TURN_S, IDLE_S, LONGEST_S, Gathering


class Clock:
    now = 100.0

    def __call__(self):
        return self.now

    async def turn(self, total_s, each_s):
        """Runs the loop for this long, in turns of one length."""
        for _ in range(round(total_s / each_s)):
            self.now += each_s
            await asyncio.sleep(0)


def run(scenario):
    async def main():
        clock = Clock()
        await scenario(Gathering(clock), clock)

    asyncio.run(main())


def test_calls_are_let_go_together_once_the_loop_has_nothing_to_do():
    async def scenario(gathering, clock):
        for _ in range(2):
            held = []
            for _ in range(3):
                held.append(gathering.hold())
                await clock.turn(IDLE_S * 3, IDLE_S * 3)
                await clock.turn(IDLE_S * 0.8, EMPTY_TURN_S / 4)
            assert not any(call.done() for call in held)
            await clock.turn(IDLE_S * 0.3, EMPTY_TURN_S / 4)
            assert all(call.done() for call in held)

    run(scenario)


def test_a_loop_that_stays_busy_holds_no_call_past_the_limit():
    async def scenario(gathering, clock):
        first = gathering.hold()
        await clock.turn(LONGEST_S * 0.9, LONGEST_S / 20)
        second = gathering.hold()
        assert not first.done()
        await clock.turn(LONGEST_S * 0.15, LONGEST_S / 20)
        assert first.done()
        assert second.done()

    run(scenario)


def test_a_caller_that_leaves_strands_nobody():
    async def scenario(gathering, clock):
        leaving, staying = gathering.hold(), gathering.hold()
        leaving.cancel()
        await clock.turn(LONGEST_S * 2, LONGEST_S * 2)
        assert staying.done()

    run(scenario)
