! Every call of the module, on three ranks and with the module mpi. With an argument, it makes a bad
! call without a status.
program calls
  use, intrinsic :: iso_c_binding, only: c_bool, c_double, c_int
  use mpi
  use convoy
  implicit none

  type, bind(C) :: located
    real(c_double) :: value
    integer(c_int) :: index
  end type

  type(convoy_member) :: member
  type(convoy_group) :: world
  integer :: rank, error

  call MPI_Init(error)
  call convoy_init_mpi(MPI_COMM_WORLD, member)
  world = convoy_world(member)
  rank = convoy_rank(world)
  call expect(convoy_size(world) == 3, "size")
  if (command_argument_count() > 0) call convoy_broadcast(world, rank, 7)
  call sections()
  call probes()
  call reductions()
  call parts()
  call refusals()
  call subgroups()
  call convoy_leave(member)
  call MPI_Finalize(error)
  print "('rank ', i0, ' is right')", rank

contains

  subroutine expect(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (.not. condition) error stop what
  end subroutine

  ! Each rank gives a reversed, strided section to the next, and the ends have nobody.
  subroutine sections()
    real, asynchronous :: grid(4, 6), got(2, 8)
    type(convoy_request), allocatable :: requests(:)
    type(convoy_envelope), asynchronous :: envelope
    integer :: i, index
    logical(c_bool) :: done
    grid = reshape([(100 * rank + i, i = 1, 24)], [4, 6])
    got = -1
    allocate (requests(4))
    call convoy_group_recv(world, merge(MPI_PROC_NULL, rank - 1, rank == 0), MPI_ANY_TAG, &
                           got(2, :), envelope, requests(1))
    call convoy_group_send(world, merge(MPI_PROC_NULL, rank + 1, rank == 2), 5, &
                           grid(3:1:-2, 2:6:2), requests(3))
    call convoy_wait_any(requests, index)
    call expect(index == 1 .or. index == 3, "wait_any")
    call convoy_wait_all(requests)
    call convoy_wait_any(requests, index)
    call convoy_wait(requests(1))
    call convoy_test(requests(1), done)
    call expect(index == 0 .and. logical(done), "null requests")
    if (rank == 0) then
      call expect(all(nint(got) == -1) .and. envelope%count == 0, "from nobody")
    else
      call expect(all(nint(got(2, :6)) == 100 * (rank - 1) + [7, 5, 15, 13, 23, 21]), "section")
      call expect(all(nint(got(1, :)) == -1) .and. all(nint(got(2, 7:)) == -1), "the rest")
      call expect(envelope%count == 6 .and. envelope%tag == 5 .and. envelope%rank == rank - 1, &
                  "envelope")
    end if
  end subroutine

  subroutine probes()
    type(convoy_message) :: message
    type(convoy_envelope) :: envelope
    character(5) :: word
    if (rank == 2) call convoy_group_send(world, 0, 9, "hello")
    if (rank /= 0) return
    call convoy_group_probe(world, MPI_ANY_SOURCE, 9, message, envelope)
    call convoy_message_recv(message, word)
    call expect(envelope%rank == 2 .and. envelope%count == 5 .and. word == "hello", "probe")
  end subroutine

  subroutine reductions()
    type(located) :: least(2)
    logical :: flags(3), any_set(3)
    complex(c_double) :: z
    integer :: own, total, shares(3)
    real(c_double) :: lag
    least = [located(-rank, rank), located(1, 10 - rank)]
    call convoy_allreduce(world, least, CONVOY_MINLOC, dtype=CONVOY_FLOAT64_INT)
    call expect(all(least%index == [2, 8]), "minloc")
    flags = [.true., rank == 1, .false.]
    call convoy_allreduce(world, flags, CONVOY_LOR, any_set)
    call convoy_allreduce(world, flags, CONVOY_LAND)
    call expect(all(any_set .eqv. [.true., .true., .false.]) .and. count(flags) == 1, "logicals")
    z = cmplx(1, rank, c_double)
    call convoy_reduce(world, z, CONVOY_SUM, 1)
    call convoy_broadcast(world, z, 1)
    call expect(nint(z%re) == 3 .and. nint(z%im) == 3, "complex")
    own = rank + 1
    call convoy_scan(world, own, CONVOY_SUM, total)
    call expect(total == (rank + 1) * (rank + 2) / 2, "scan")
    total = 0
    call convoy_exclusive_scan(world, own, CONVOY_SUM, total)
    call expect(total == rank * (rank + 1) / 2, "exclusive scan")
    shares = [1, 2, 3]
    call convoy_reduce_scatter(world, shares, total, CONVOY_SUM)
    call expect(total == 3 * (rank + 1), "reduce_scatter")
    call convoy_straggler(world, own, lag)
    call expect((own == CONVOY_NO_RANK .or. own < 3) .and. lag >= 0, "straggler")
  end subroutine

  subroutine parts()
    integer, parameter :: counts(3) = [1, 2, 3], places(3) = [7, 4, 0], ones(3) = 1
    integer :: own(3), whole(8), swapped(6)
    own = rank + 1
    whole = 0
    call convoy_allgather(world, own(:rank + 1), whole, counts, places)
    call expect(all(whole == [3, 3, 3, 0, 2, 2, 0, 1]), "allgather")
    whole = 10 * whole
    call convoy_scatter(world, whole, own(:rank + 1), 2, counts, places)
    call convoy_gather(world, own(:rank + 1), swapped, 0, counts)
    if (rank == 0) call expect(all(swapped == [10, 20, 20, 30, 30, 30]), "scatter and gather")
    own = 10 * rank + [0, 1, 2]
    swapped = -1
    call convoy_alltoall(world, own, swapped, ones, ones, out_displacements=[4, 2, 0])
    call expect(all(swapped == [20 + rank, -1, 10 + rank, -1, rank, -1]), "alltoall")
  end subroutine

  subroutine refusals()
    type(located) :: pair
    character(200) :: text
    integer :: status
    pair = located(0, 0)
    call convoy_allreduce(world, pair, CONVOY_SUM, status=status)
    call convoy_last_error(text)
    call expect(status == CONVOY_ERR_ARGUMENT .and. index(text, "`dtype`") > 0, "no dtype")
    call convoy_barrier(world, status=status)
    call expect(status == CONVOY_OK, "after a refusal")
  end subroutine

  subroutine subgroups()
    type(convoy_group) :: ends
    call convoy_group_split(world, merge(MPI_UNDEFINED, 0, rank == 1), -rank, ends)
    if (rank /= 1) call expect(convoy_rank(ends) == 1 - rank / 2, "split")
    call convoy_group_free(ends)
  end subroutine
end program
