"""Starting under mpirun, with and without mpi4py."""

from support import mpirun, output_of, python


def test_communicators_go_in_and_come_out():
    program = python("""
        import convoy, numpy
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        member = convoy.init_mpi(MPI.COMM_WORLD.Split(rank // 2, -rank))
        total = numpy.array(rank)
        member.world.allreduce(total)
        comm = member.world.to_mpi()
        print(f"rank {rank}: id {member.id}, sum {total}, {comm.allgather(rank)}\\n", end="")
        comm.Free()
        """)
    assert sorted(output_of(mpirun(3) + program).splitlines()) == [
        "rank 0: id 1, sum 1, [1, 0]",
        "rank 1: id 0, sum 1, [1, 0]",
        "rank 2: id 0, sum 2, [2]",
    ]


def test_mpi_carries_tensors_when_asked():
    program = python("""
        import convoy, numpy
        with convoy.init_mpi(paths="mpi") as member:
            total = numpy.ones(100_000)
            member.world.allreduce(total)
            print(f"{total.sum()} by {member.path_to(1 - member.id)}\\n", end="")
            member.world.barrier()  # a path closes when its peer leaves
        """)
    assert output_of(mpirun(2) + program).splitlines() == ["200000.0 by mpi"] * 2


def test_a_rank_exits_without_waiting_for_the_others():
    program = python("""
        import convoy, os, time
        with convoy.init_mpi() as member:
            pid = member.recv() if member.id else member.send(os.getpid(), 1)
        while pid and os.path.exists(f"/proc/{pid}"):
            time.sleep(0.01)
        print("done")
        """)
    assert output_of(mpirun(2) + program).count("done") == 2


def test_an_exception_on_one_rank_ends_the_job():
    program = python("""
        import convoy
        with convoy.init_mpi() as member:
            member.recv() if member.id else 1 / 0
        """)
    assert "ZeroDivisionError" in output_of(mpirun(2) + program, succeeds=False)
