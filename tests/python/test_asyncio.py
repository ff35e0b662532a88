"""Awaiting requests, probes, events, roles and versions."""

import asyncio
import threading

import numpy
import pytest

import convoy
from support import PATIENCE, in_thread


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_more_requests_than_a_pipe_holds_are_awaited_without_a_thread(pair):
    sender, receiver = pair
    cells, threads = numpy.zeros(10_000, int), threading.active_count()

    async def main():
        requests = [receiver.start.recv_into(cells[i : i + 1], tag=i) for i in range(len(cells))]
        tasks = asyncio.gather(*requests, requests[0])
        await settle()
        assert threading.active_count() == threads
        for tag in reversed(range(len(cells))):
            sender.send(numpy.array([tag]), receiver.id, tag=tag)
        requests[0].wait()
        return await tasks

    assert [envelope.tag for envelope in run(main())] == [*range(len(cells)), 0]
    assert cells.tolist() == [*range(len(cells))]


def test_a_loop_that_waits_sleeps(member):
    async def main():
        loop, turns = asyncio.get_running_loop(), []
        select = loop._selector.select
        loop._selector.select = lambda timeout: turns.append(timeout) or select(timeout)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(member.aio.recv(), 0.3)
        return len(turns)

    assert run(main()) < 15


def test_loops_on_several_threads_get_their_own(worlds):
    async def total(world):
        for _ in range(50):
            value = numpy.ones(1)
            await world.start.allreduce(value)
            assert value == 3
        return True

    assert all(each.result(PATIENCE) for each in [in_thread(run, total(w)) for w in worlds])


def test_cancelling_a_task_cancels_its_request(pair):
    sender, receiver = pair

    async def main():
        request = receiver.start.recv_into(numpy.zeros(1))
        tasks = [asyncio.ensure_future(each) for each in (request, receiver.aio.probe())]
        await settle()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        with pytest.raises(convoy.CancelledError):
            request.wait(0)
        await sender.start.send({"kept": 1}, receiver.id)
        return await receiver.aio.recv()

    assert run(main()) == {"kept": 1}


def test_time_limits_lose_no_message(pair):
    sender, receiver = pair
    count, into = 40, {"bulk": numpy.zeros(1 << 20)}

    def send():
        for number in range(count):
            sender.send({"number": number, "bulk": numpy.full(1 << 20, float(number))}, receiver.id)

    async def main():
        numbers, sending = [], in_thread(send)
        while len(numbers) < count:
            try:
                async with asyncio.timeout(0.0005):
                    numbers.append((await receiver.aio.recv(into=into))["number"])
            except TimeoutError:
                continue
            assert (into["bulk"] == numbers[-1]).all()
            await settle()  # no cancellation is left over
        sending.result(PATIENCE)
        return numbers

    assert run(main()) == [*range(count)]


def test_a_cancellation_that_comes_too_late_strikes_at_the_next_wait(pair):
    sender, receiver = pair
    received = []

    async def receive(request):
        received.append(await request)
        await asyncio.Event().wait()

    async def main():
        request = receiver.start.recv_into(numpy.zeros(1), tag=5)
        task = asyncio.create_task(receive(request))
        await settle()
        sender.send(numpy.ones(1), receiver.id, tag=5)
        request.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert run(main())
    assert [envelope.tag for envelope in received] == [5]


def test_events_roles_and_versions_are_awaited(tmp_path):
    async def main(learner):
        waits = asyncio.gather(learner.aio.next_event(), learner.aio.find("collector"))
        await settle()
        with convoy.join(tmp_path / "job", role="collector") as collector:
            event, found = await waits
            assert (event.kind, event.peer, found) == ("joined", collector.id, collector.id)
            weights, into = collector.subscribe("learner", "weights"), numpy.zeros(2)
            feed = learner.publisher("weights")
            for version in 1, 2:
                fetch = asyncio.create_task(weights.aio.fetch(into=into))
                await settle()
                feed.publish(numpy.full(2, float(version)))
                assert (await fetch is into, weights.version, into[1]) == (True, version, version)

    with convoy.create(role="learner", address_file=tmp_path / "job") as learner:
        run(main(learner))


def test_leaving_ends_every_wait(member):
    async def main():
        feed = member.subscribe("learner", "weights")
        waits = [member.aio.recv(), member.aio.next_event(), member.aio.find("x"), feed.aio.fetch()]
        tasks = asyncio.gather(*waits, return_exceptions=True)
        await settle()
        member.leave()
        return await tasks

    assert all(isinstance(outcome, convoy.Error) for outcome in run(main()))
