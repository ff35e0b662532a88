"""Ways to run a job: as threads, as forked processes, or as programs."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path

import convoy

SOURCE = Path(__file__).resolve().parents[2]
PATIENCE = 120  # seconds, after which anything counts as a hang

# PyTorch takes seconds to import, so processes are forked from one that has.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["support", "convoy.torch", "torch._dynamo", "torch.distributed.fsdp"])


def in_thread(function, *arguments, **keywords):
    """Unlike an executor's, this thread cannot keep a failed run from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_each(items, function):
    futures = [in_thread(function, item) for item in items]
    return [future.result(PATIENCE) for future in futures]


def found(size, **settings):
    """The members of a new job, all in this process."""
    barrier, slots = threading.Barrier(size, timeout=PATIENCE), [b""] * size

    def found_one(rank):
        def allgather(mine):
            slots[rank] = mine
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            return gathered

        return convoy.init(rank, size, allgather, **settings)

    return on_each(range(size), found_one)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _report(pipe, function, arguments):
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def in_processes(*calls):
    """Runs each (function, *arguments) in a process. One that was killed gives None."""
    pipes, processes = [], []
    try:
        for function, *arguments in calls:
            ours, theirs = FORKS.Pipe(duplex=False)
            processes.append(FORKS.Process(target=_report, args=(theirs, function, arguments)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ready, "a process hangs"
            for pipe in ready:
                try:
                    results[pipe], failure = pipe.recv()
                except EOFError:
                    process = processes[pipes.index(pipe)]
                    process.join()
                    assert process.exitcode == -signal.SIGKILL
                    results[pipe], failure = None, None
                assert not failure, f"in process {pipes.index(pipe)}:\n{failure}"
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def as_torch_rank(function, rank, size, path, backend):
    import torch.distributed as dist

    dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=size)
    result = function(rank)
    dist.destroy_process_group()
    return result


def mpirun(ranks, surviving=False):
    launcher = "mpi_run_surviving" if surviving else "mpi_run"
    script = f'source "{SOURCE}/scripts/lib/mpi.sh" && {launcher} "$@"'
    return ["bash", "-c", script, "-", str(ranks)]


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


@contextlib.contextmanager
def started(command, **environment):
    """A program whose output, with stderr, can be read. It is ended when the block is."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog = threading.Timer(PATIENCE, end)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            if process.poll() is None:
                end()


def output_of(command, succeeds=True, **environment):
    with started(command, **environment) as process:
        output = process.stdout.read()
        status = process.wait()
    assert status != -signal.SIGKILL, f"it hangs:\n{output}"
    assert (status == 0) == succeeds, output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
