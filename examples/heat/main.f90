! The twin of main.c, with the same checksum: mpirun -n 4 heat-fortran [EDGE [STEPS]]
!
! The halos are array sections, and travel as they lie.
program heat
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use mpi_f08
  use convoy
  implicit none

  integer, parameter :: int128 = selected_int_kind(38)
  real(real64), allocatable, asynchronous, target :: cells(:, :, :, :)
  integer :: edge, steps, first(3), n(3), step, now
  type(MPI_Comm) :: cartesian
  type(convoy_member) :: member
  type(convoy_group) :: world
  type(convoy_plan) :: plans(0:1)
  real(real64) :: start

  edge = argument(1, 64)
  steps = argument(2, 100)
  call MPI_Init()
  call cut_cube()
  call convoy_init_mpi(cartesian, member)
  world = convoy_world(member)
  allocate (cells(0:n(1) + 1, 0:n(2) + 1, 0:n(3) + 1, 0:1), source=0.0_real64)
  call fill(cells(1:n(1), 1:n(2), 1:n(3), 0))
  call plan_halos(0)
  call plan_halos(1)

  start = MPI_Wtime()
  do step = 0, steps - 1
    now = mod(step, 2)
    call convoy_plan_start(plans(now))
    call convoy_plan_wait(plans(now))
    call update(cells(:, :, :, now), cells(:, :, :, 1 - now))
  end do
  call report(cells(1:n(1), 1:n(2), 1:n(3), mod(steps, 2)), MPI_Wtime() - start)

  call convoy_plan_free(plans(0))
  call convoy_plan_free(plans(1))
  call convoy_leave(member)
  deallocate (cells)
  call MPI_Comm_free(cartesian)
  call MPI_Finalize()

contains

  integer function argument(position, default)
    integer, intent(in) :: position, default
    character(32) :: text
    integer :: status
    argument = default
    if (command_argument_count() < position) return
    call get_command_argument(position, text)
    read (text, *, iostat=status) argument
    if (status /= 0 .or. argument < 1) error stop "usage: heat-fortran [EDGE [STEPS]]"
  end function

  ! MPI numbers the axes as C does, so its first is the last here.
  subroutine cut_cube()
    integer :: ranks, rank, cuts(3), place(3)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    cuts = 0
    call MPI_Dims_create(ranks, 3, cuts)
    if (cuts(1) > edge) error stop "there are more ranks along an edge than cells"
    call MPI_Cart_create(MPI_COMM_WORLD, 3, cuts, [.true., .false., .false.], .true., cartesian)
    call MPI_Comm_rank(cartesian, rank)
    call MPI_Cart_coords(cartesian, rank, 3, place)
    first(3:1:-1) = edge * place / cuts
    n(3:1:-1) = edge * (place + 1) / cuts - first(3:1:-1)
  end subroutine

  subroutine plan_halos(grid)
    integer, intent(in) :: grid
    integer :: below(3), above(3), axis
    do axis = 1, 3
      call MPI_Cart_shift(cartesian, 3 - axis, 1, below(axis), above(axis))
    end do
    associate (x => n(1), y => n(2), z => n(3))
      call convoy_plan_create(world, &
          [convoy_edge(below(1), 1, cells(1, 1:y, 1:z, grid)), &
           convoy_edge(above(1), 2, cells(x, 1:y, 1:z, grid)), &
           convoy_edge(below(2), 3, cells(1:x, 1, 1:z, grid)), &
           convoy_edge(above(2), 4, cells(1:x, y, 1:z, grid)), &
           convoy_edge(below(3), 5, cells(1:x, 1:y, 1, grid)), &
           convoy_edge(above(3), 6, cells(1:x, 1:y, z, grid))], &
          [convoy_edge(above(1), 1, cells(x + 1, 1:y, 1:z, grid)), &
           convoy_edge(below(1), 2, cells(0, 1:y, 1:z, grid)), &
           convoy_edge(above(2), 3, cells(1:x, y + 1, 1:z, grid)), &
           convoy_edge(below(2), 4, cells(1:x, 0, 1:z, grid)), &
           convoy_edge(above(3), 5, cells(1:x, 1:y, z + 1, grid)), &
           convoy_edge(below(3), 6, cells(1:x, 1:y, 0, grid))], plans(grid))
    end associate
  end subroutine

  subroutine update(old, next)
    real(real64), intent(in) :: old(0:, 0:, 0:)
    real(real64), intent(inout) :: next(0:, 0:, 0:)
    integer :: i, j, k
    do concurrent (k = 1:n(3), j = 1:n(2), i = 1:n(1))
      next(i, j, k) = 0.25_real64 * old(i, j, k) + 0.125_real64 * &
          (((old(i, j, k - 1) + old(i, j, k + 1)) + (old(i, j - 1, k) + old(i, j + 1, k))) + &
           (old(i - 1, j, k) + old(i + 1, j, k)))
    end do
  end subroutine

  ! Fortran has no unsigned integers, so wider ones hold the 64 bits.
  pure integer(int128) function low_bits(number)
    integer(int128), intent(in) :: number
    low_bits = iand(number, 2_int128**64 - 1)
  end function

  pure integer(int128) function scramble(bits)
    integer(int128), intent(in) :: bits
    scramble = low_bits(bits * (11400714819323198485_int128 - 2_int128**64))
    scramble = ieor(scramble, shiftr(scramble, 29))
  end function

  pure integer(int128) function number_of(i, j, k)
    integer, intent(in) :: i, j, k
    number_of = (int(first(3) + k - 1, int128) * edge + first(2) + j - 1) * edge + first(1) + i - 1
  end function

  subroutine fill(inner)
    real(real64), intent(out) :: inner(:, :, :)
    integer :: i, j, k
    do concurrent (k = 1:n(3), j = 1:n(2), i = 1:n(1))
      inner(i, j, k) = real(mod(scramble(number_of(i, j, k) + 1), 1000_int128), real64)
    end do
  end subroutine

  subroutine report(inner, seconds)
    real(real64), intent(in) :: inner(:, :, :), seconds
    integer(int128) :: own
    integer(int64) :: total
    integer :: i, j, k
    own = 0
    do k = 1, n(3)
      do j = 1, n(2)
        do i = 1, n(1)
          own = low_bits(own + scramble(ieor(scramble(number_of(i, j, k)), &
              int(transfer(inner(i, j, k), 0_int64), int128))))
        end do
      end do
    end do
    total = int(merge(own - 2_int128**64, own, btest(own, 63)), int64)
    call convoy_allreduce(world, total, CONVOY_SUM)
    if (convoy_rank(world) == 0) &
        print "('checksum ', z16.16, ' after ', i0, ' steps in ', f0.3, ' s')", total, steps, seconds
  end subroutine
end program
