! Convoy for Fortran programs that MPI starts. Each call is as in convoy.h, but:
!
!  - A tensor is any scalar, array or array section, and is not copied. Its elements travel in
!    Fortran's order. Characters and derived types travel as bytes, and are counted so.
!  - Without the argument `status`, a failure prints its reason and ends the program.
!  - With the argument `request` a call returns at once. Its arrays then need the attribute
!    ASYNCHRONOUS, and so do those of a plan.
!  - MPI_ANY_SOURCE, MPI_PROC_NULL and MPI_ANY_TAG mean what they do in MPI.
module convoy
  use, intrinsic :: iso_c_binding, only: c_bool, c_char, c_double, c_int, c_int64_t, &
      c_null_ptr, c_ptr
  use mpi_f08, only: MPI_Comm
  implicit none
  private :: c_bool, c_char, c_double, c_int, c_int64_t, c_null_ptr, c_ptr, MPI_Comm

  integer, parameter :: CONVOY_ANY_RANK = -1001, CONVOY_NO_RANK = -1002, CONVOY_ANY_TAG = -1, &
      CONVOY_NO_COLOR = -1

  enum, bind(C)
    enumerator :: CONVOY_OK = 0, CONVOY_ERR_ARGUMENT, CONVOY_ERR_MISMATCH, CONVOY_ERR_PEER_LOST, &
        CONVOY_ERR_TIMEOUT, CONVOY_ERR_UNREACHABLE, CONVOY_ERR_DENIED, CONVOY_ERR_EXPELLED, &
        CONVOY_ERR_STATE_LOST, CONVOY_ERR_RESOURCE, CONVOY_ERR_UNSUPPORTED, CONVOY_ERR_CANCELLED, &
        CONVOY_ERR_DEVICE
    enumerator :: CONVOY_SUM = 1, CONVOY_AVG, CONVOY_PROD, CONVOY_MIN, CONVOY_MAX, CONVOY_AND, &
        CONVOY_OR, CONVOY_XOR, CONVOY_LAND, CONVOY_LOR, CONVOY_LXOR, CONVOY_MINLOC, CONVOY_MAXLOC
    ! For types with BIND(C) that hold a value and then an integer(c_int).
    enumerator :: CONVOY_INT32_INT = 18, CONVOY_INT64_INT, CONVOY_FLOAT32_INT, CONVOY_FLOAT64_INT
  end enum

  type, bind(C) :: convoy_member
    type(c_ptr) :: pointer = c_null_ptr
  end type

  type, bind(C) :: convoy_group
    type(c_ptr) :: pointer = c_null_ptr
  end type

  type, bind(C) :: convoy_request
    type(c_ptr) :: pointer = c_null_ptr
  end type

  type, bind(C) :: convoy_message
    type(c_ptr) :: pointer = c_null_ptr
  end type

  type, bind(C) :: convoy_plan
    type(c_ptr) :: pointer = c_null_ptr
  end type

  type, bind(C) :: convoy_envelope
    integer(c_int64_t) :: peer, tag
    integer(c_int) :: rank
    integer(c_int64_t) :: count, reserved(3)
  end type

  type, bind(C) :: convoy_edge
    integer(c_int64_t) :: hidden(38)
  end type

  ! convoy_edge(rank, tag, array) is one send or receive of a plan.
  interface convoy_edge
    type(convoy_edge) function convoy_make_edge(rank, tag, array) bind(C, name="convoy_f_edge")
      import
      integer(c_int), value :: rank, tag
      type(*), dimension(..), asynchronous, target :: array
    end function
  end interface

  ! For a communicator of the module mpi, or of mpi_f08.
  interface convoy_init_mpi
    subroutine convoy_init_from_handle(comm, member, status) &
        bind(C, name="convoy_f_init_from_handle")
      import
      integer(c_int), value :: comm
      type(convoy_member), intent(out) :: member
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_init_from_type(comm, member, status) &
        bind(C, name="convoy_f_init_from_type")
      import
      type(MPI_Comm), intent(in) :: comm
      type(convoy_member), intent(out) :: member
      integer(c_int), intent(out), optional :: status
    end subroutine
  end interface

  interface
    subroutine convoy_leave(member, status) bind(C, name="convoy_f_leave")
      import
      type(convoy_member), intent(inout) :: member
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_last_error(text) bind(C, name="convoy_f_last_error")
      import
      character(kind=c_char, len=*), intent(out) :: text
    end subroutine

    type(convoy_group) function convoy_world(member) bind(C, name="convoy_f_world")
      import
      type(convoy_member), intent(in) :: member
    end function

    integer(c_int) function convoy_rank(group) bind(C, name="convoy_f_rank")
      import
      type(convoy_group), intent(in) :: group
    end function

    integer(c_int) function convoy_size(group) bind(C, name="convoy_f_size")
      import
      type(convoy_group), intent(in) :: group
    end function

    subroutine convoy_group_split(parent, color, key, group, status) &
        bind(C, name="convoy_f_group_split")
      import
      type(convoy_group), intent(in) :: parent
      integer(c_int), value :: color, key
      type(convoy_group), intent(out) :: group
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_group_free(group) bind(C, name="convoy_f_group_free")
      import
      type(convoy_group), intent(inout) :: group
    end subroutine

    subroutine convoy_group_send(group, to, tag, array, request, status) &
        bind(C, name="convoy_f_group_send")
      import
      type(convoy_group), intent(in) :: group
      integer(c_int), value :: to, tag
      type(*), dimension(..), intent(in), asynchronous :: array
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! The message may have fewer elements than the array, as in MPI.
    subroutine convoy_group_recv(group, from, tag, array, envelope, request, status) &
        bind(C, name="convoy_f_group_recv")
      import
      type(convoy_group), intent(in) :: group
      integer(c_int), value :: from, tag
      type(*), dimension(..), asynchronous :: array
      type(convoy_envelope), intent(inout), asynchronous, optional :: envelope
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_group_probe(group, from, tag, message, envelope, status) &
        bind(C, name="convoy_f_group_probe")
      import
      type(convoy_group), intent(in) :: group
      integer(c_int), value :: from, tag
      type(convoy_message), intent(out) :: message
      type(convoy_envelope), intent(out) :: envelope
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_message_recv(message, array, request, status) &
        bind(C, name="convoy_f_message_recv")
      import
      type(convoy_message), intent(inout) :: message
      type(*), dimension(..), asynchronous :: array
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! A request that was never started, or has been collected, is null, and these pass over it.
    subroutine convoy_wait(request, status) bind(C, name="convoy_f_wait")
      import
      type(convoy_request), intent(inout) :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_test(request, done, status) bind(C, name="convoy_f_test")
      import
      type(convoy_request), intent(inout) :: request
      logical(c_bool), intent(out) :: done
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_wait_all(requests, status) bind(C, name="convoy_f_wait_all")
      import
      type(convoy_request), intent(inout), contiguous :: requests(:)
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! `index` counts from 1, and is 0 if all are null.
    subroutine convoy_wait_any(requests, index, status) bind(C, name="convoy_f_wait_any")
      import
      type(convoy_request), intent(inout), contiguous :: requests(:)
      integer(c_int), intent(out) :: index
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_plan_create(group, sends, receives, plan, status) &
        bind(C, name="convoy_f_plan_create")
      import
      type(convoy_group), intent(in) :: group
      type(convoy_edge), intent(in), contiguous :: sends(:), receives(:)
      type(convoy_plan), intent(out) :: plan
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_plan_start(plan, status) bind(C, name="convoy_f_plan_start")
      import
      type(convoy_plan), intent(in) :: plan
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_plan_wait(plan, status) bind(C, name="convoy_f_plan_wait")
      import
      type(convoy_plan), intent(in) :: plan
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_plan_free(plan) bind(C, name="convoy_f_plan_free")
      import
      type(convoy_plan), intent(inout) :: plan
    end subroutine

    subroutine convoy_barrier(group, request, status) bind(C, name="convoy_f_barrier")
      import
      type(convoy_group), intent(in) :: group
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_broadcast(group, array, root, request, status) &
        bind(C, name="convoy_f_broadcast")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), asynchronous :: array
      integer(c_int), value :: root
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! Without `out`, a reduction is in place. `dtype` is for the pairs of MINLOC and MAXLOC.
    subroutine convoy_allreduce(group, array, op, out, dtype, request, status) &
        bind(C, name="convoy_f_allreduce")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), asynchronous :: array
      integer(c_int), value :: op
      type(*), dimension(..), asynchronous, optional :: out
      integer(c_int), intent(in), optional :: dtype
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_reduce(group, array, op, root, out, dtype, request, status) &
        bind(C, name="convoy_f_reduce")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), asynchronous :: array
      integer(c_int), value :: op, root
      type(*), dimension(..), asynchronous, optional :: out
      integer(c_int), intent(in), optional :: dtype
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_scan(group, array, op, out, dtype, request, status) &
        bind(C, name="convoy_f_scan")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), asynchronous :: array
      integer(c_int), value :: op
      type(*), dimension(..), asynchronous, optional :: out
      integer(c_int), intent(in), optional :: dtype
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_exclusive_scan(group, array, op, out, dtype, request, status) &
        bind(C, name="convoy_f_exclusive_scan")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), asynchronous :: array
      integer(c_int), value :: op
      type(*), dimension(..), asynchronous, optional :: out
      integer(c_int), intent(in), optional :: dtype
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! Displacements count from 0, as in MPI.
    subroutine convoy_allgather(group, part, whole, counts, displacements, request, status) &
        bind(C, name="convoy_f_allgather")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), intent(in), asynchronous :: part
      type(*), dimension(..), asynchronous :: whole
      integer(c_int), intent(in), optional :: counts(*), displacements(*)
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_gather(group, part, whole, root, counts, displacements, request, status) &
        bind(C, name="convoy_f_gather")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), intent(in), asynchronous :: part
      type(*), dimension(..), asynchronous :: whole
      integer(c_int), value :: root
      integer(c_int), intent(in), optional :: counts(*), displacements(*)
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_scatter(group, whole, part, root, counts, displacements, request, status) &
        bind(C, name="convoy_f_scatter")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), intent(in), asynchronous :: whole
      type(*), dimension(..), asynchronous :: part
      integer(c_int), value :: root
      integer(c_int), intent(in), optional :: counts(*), displacements(*)
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_reduce_scatter(group, whole, part, op, counts, dtype, request, status) &
        bind(C, name="convoy_f_reduce_scatter")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), intent(in), asynchronous :: whole
      type(*), dimension(..), asynchronous :: part
      integer(c_int), value :: op
      integer(c_int), intent(in), optional :: counts(*)
      integer(c_int), intent(in), optional :: dtype
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    subroutine convoy_alltoall(group, in, out, in_counts, out_counts, in_displacements, &
        out_displacements, request, status) bind(C, name="convoy_f_alltoall")
      import
      type(convoy_group), intent(in) :: group
      type(*), dimension(..), intent(in), asynchronous :: in
      type(*), dimension(..), asynchronous :: out
      integer(c_int), intent(in), optional :: in_counts(*), out_counts(*)
      integer(c_int), intent(in), optional :: in_displacements(*), out_displacements(*)
      type(convoy_request), intent(out), optional :: request
      integer(c_int), intent(out), optional :: status
    end subroutine

    ! `lag` is in seconds.
    subroutine convoy_straggler(group, rank, lag, status) bind(C, name="convoy_f_straggler")
      import
      type(convoy_group), intent(in) :: group
      integer(c_int), intent(out) :: rank
      real(c_double), intent(out) :: lag
      integer(c_int), intent(out), optional :: status
    end subroutine
  end interface
end module
