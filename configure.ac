dnl Finds the compiler and the dependencies. Run autoconf 2.71 after a change, and commit configure.
AC_PREREQ([2.71])
AC_INIT([Convoy], [0.2.0])
AC_CONFIG_SRCDIR([include/convoy.h])

dnl ---- Compiler ----

: ${CFLAGS="-O2 -g"}
AC_PROG_CC
AC_CHECK_TOOL([AR], [ar])
AC_CHECK_TOOL([PKG_CONFIG], [pkg-config], [false])
AC_SUBST([ABSOLUTE_SOURCE], [`cd "$srcdir" && pwd`])
AS_CASE(["$ABSOLUTE_SOURCE:`pwd`"], [*" "*],
  [AC_MSG_ERROR([make cannot work in a directory whose path has a space; move the tree])])

dnl CONVOY_IF_FLAGS(FLAGS, IF-ACCEPTED, IF-NOT)
AC_DEFUN([CONVOY_IF_FLAGS], [
  AC_MSG_CHECKING([whether $CC accepts $1])
  saved_CFLAGS=$CFLAGS
  CFLAGS="$CFLAGS -Werror $1"
  AC_LINK_IFELSE([AC_LANG_SOURCE([int main(void) { return 0; }])], [accepted=yes], [accepted=no])
  CFLAGS=$saved_CFLAGS
  AC_MSG_RESULT([$accepted])
  AS_IF([test $accepted = yes], [$2], [$3])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AS_IF([test "$enable_werror" = yes], [AC_SUBST([WERROR], [-Werror])])

AC_ARG_ENABLE([sanitizers],
  [AS_HELP_STRING([--enable-sanitizers@<:@=LIST@:>@],
     [build with -fsanitize=LIST @<:@address,undefined@:>@])], [], [enable_sanitizers=no])
AS_IF([test "$enable_sanitizers" = yes], [enable_sanitizers=address,undefined])
AS_IF([test "$enable_sanitizers" != no], [
  AC_SUBST([SANITIZE],
    ["-fsanitize=$enable_sanitizers -fno-sanitize-recover=all -fno-omit-frame-pointer"])
  CONVOY_IF_FLAGS([$SANITIZE], [],
    [AC_MSG_ERROR([$CC cannot build with -fsanitize=$enable_sanitizers; see config.log])])
  : ${enable_lto=no}])

dnl Fat objects also hold machine code, so each test links without optimising the library again.
AC_ARG_ENABLE([lto], [AS_HELP_STRING([--disable-lto], [no link-time optimisation])])
AS_IF([test "$enable_lto" != no],
  [CONVOY_IF_FLAGS([-flto=auto -ffat-lto-objects],
     [AC_SUBST([LTO], ["-flto=auto -ffat-lto-objects"]) enable_lto=yes], [enable_lto=no])])

dnl ---- Dependencies ----

AS_FUNCTION_DESCRIBE([take_flags], [WORD...],
  [Sorts the words of a command line into $found_cflags and $found_libs. A dependency's headers
become system headers, so that their warnings are not ours, and a library directory that the loader
does not search becomes a run path.])
take_flags() {
  found_cflags= found_libs=
  for word; do
    case $word in
    -I/usr/include) ;;
    -I*) found_cflags="$found_cflags -isystem ${word#-I}" ;;
    -D*) found_cflags="$found_cflags $word" ;;
    -L/usr/lib* | -L/lib*) found_libs="$found_libs $word" ;;
    -L*) found_libs="$found_libs $word -Wl,-rpath,${word#-L}" ;;
    -l* | -Wl,* | -pthread) found_libs="$found_libs $word" ;;
    esac
  done
}

AS_FUNCTION_DESCRIBE([guess_flags], [PREFIX MODULE LIBRARIES],
  [Prints the flags of a dependency: those under PREFIX if it is a path, else pkg-config's.])
guess_flags() {
  case $1 in
  /*)
    echo "-I$1/include"
    first_library=${3%% *}
    for directory in "$1/lib" "$1/lib64" "$1/lib/`$CC -print-multiarch 2>/dev/null`"; do
      if test -e "$directory/lib${first_library#-l}.so"; then
        echo "-L$directory $3"
        break
      fi
    done ;;
  *) $PKG_CONFIG --cflags --libs "$2" 2>&AS_MESSAGE_LOG_FD || echo "$3" ;;
  esac
}

# cmocka.h does not include what it needs.
prelude='#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>'

dnl CONVOY_WITH(NAME, HELP): the option --with-NAME=PREFIX.
AC_DEFUN([CONVOY_WITH], [
  AC_ARG_WITH([$1], [AS_HELP_STRING([--with-$1=PREFIX], [$2])], [], [with_$1=auto])
  AS_CASE([$with_$1], [auto | yes | no], [],
    [/*], [test -d "$with_$1" || AC_MSG_ERROR([--with-$1: $with_$1 is not a directory])],
    [AC_MSG_ERROR([--with-$1 takes an absolute path, not '$with_$1'])])])

dnl CONVOY_FIND(NAME, FLAGS, HEADER, CALL, DEBIAN-PACKAGE, required|optional)
dnl Sets NAME_CFLAGS, NAME_LIBS and HAVE_NAME, once a program that makes CALL has linked. An optional
dnl dependency that the user asked for is required.
AC_DEFUN([CONVOY_FIND], [
  m4_pushdef([UPPER], m4_toupper([$1]))
  AC_ARG_VAR(UPPER[_CFLAGS], [compiler flags for $1, in place of the search])
  AC_ARG_VAR(UPPER[_LIBS], [linker flags for $1, in place of the search])
  AC_SUBST([HAVE_]UPPER, [no])
  AS_IF([test "$with_$1" != no], [
    AS_CASE([$with_$1], [/*],
      [test -n "$UPPER[]_CFLAGS" || find -L "$with_$1/include" -path '*/$3' 2>/dev/null | grep -q . ||
         AC_MSG_ERROR([--with-$1: there is no $3 under $with_$1/include])])
    AC_MSG_CHECKING([for $1])
    take_flags $2
    : ${UPPER[]_CFLAGS=$found_cflags} ${UPPER[]_LIBS=$found_libs}
    saved_CPPFLAGS=$CPPFLAGS saved_LIBS=$LIBS
    CPPFLAGS="$CPPFLAGS $UPPER[]_CFLAGS" LIBS="$UPPER[]_LIBS $LIBS"
    AC_LINK_IFELSE([AC_LANG_PROGRAM([$prelude
@%:@include <$3>], [$4;])], [HAVE_[]UPPER=yes])
    CPPFLAGS=$saved_CPPFLAGS LIBS=$saved_LIBS
    AC_MSG_RESULT([$HAVE_[]UPPER])
    AS_IF([test $HAVE_[]UPPER = no && test "$6:$with_$1" != optional:auto],
      [AC_MSG_ERROR([cannot build a program with $1 (<$3>); config.log has the compiler's words.
Install it (Debian: apt-get install $5), or say where it is with --with-$1=PREFIX.])])])
  AS_IF([test $HAVE_[]UPPER = no], [UPPER[]_CFLAGS= UPPER[]_LIBS=])
  m4_popdef([UPPER])])

CONVOY_WITH([ucx], [where UCX 1.13 or later is installed])
CONVOY_WITH([sodium], [where libsodium is installed])
CONVOY_WITH([mpi], [where MPI is installed; --without-mpi builds only what needs none])
CONVOY_WITH([hwloc], [where hwloc is installed (required)])
CONVOY_WITH([cuda], [where the CUDA toolkit is installed (optional)])
CONVOY_WITH([cmocka], [where cmocka is installed (for make check)])
AS_IF([test "$with_ucx" = no || test "$with_sodium" = no],
  [AC_MSG_ERROR([Convoy cannot be built without UCX and libsodium])])

AS_IF([test "$with_hwloc" = no],
  [AC_MSG_ERROR([Convoy cannot be built without hwloc, by which it finds the GPU and the network card
nearest to each process. Install it (Debian: apt-get install libhwloc-dev), or say where it is with
--with-hwloc=PREFIX. Open MPI needs it too, so its prefix may do.])])

CONVOY_FIND([ucx], [`guess_flags "$with_ucx" ucx "-lucp -luct -lucs"`], [ucp/api/ucp.h],
  [_Static_assert(UCP_API_VERSION >= UCP_VERSION(1, 13), "UCX 1.13 or later is needed");
   ucp_get_version_string()], [libucx-dev], [required])
CONVOY_FIND([sodium], [`guess_flags "$with_sodium" libsodium -lsodium`], [sodium.h],
  [return sodium_init()], [libsodium-dev], [required])

dnl MPI's compiler wrapper knows its flags best; Open MPI's and MPICH's both answer -show.
AC_ARG_VAR([MPICC], [MPI's compiler wrapper, which is only asked for its flags])
AC_ARG_VAR([MPIRUN], [the launcher that the tests use])
AS_CASE([$with_mpi], [/*], [mpi_path=$with_mpi/bin], [mpi_path=$PATH])
AC_PATH_PROG([MPICC], [mpicc], [false], [$mpi_path])
AC_PATH_PROG([MPIRUN], [mpirun], [mpirun], [$mpi_path])
CONVOY_FIND([mpi], [`$MPICC -show 2>&AS_MESSAGE_LOG_FD || guess_flags "$with_mpi" mpi-c -lmpi`],
  [mpi.h], [MPI_Init(0, 0)], [libopenmpi-dev openmpi-bin], [required])

dnl The module takes arrays by their C descriptors, whose header is the Fortran compiler's own.
AC_ARG_ENABLE([fortran], [AS_HELP_STRING([--disable-fortran], [do not build the Fortran module])], [],
  [enable_fortran=auto])
AC_ARG_VAR([MPIFORT], [MPI's Fortran compiler wrapper, around gfortran 12 or later])
AC_PATH_PROG([MPIFORT], [mpifort], [false], [$mpi_path])
AC_SUBST([HAVE_FORTRAN], [no])
AS_IF([test $HAVE_MPI = yes && test "$enable_fortran" != no], [
  AC_MSG_CHECKING([for Fortran with mpi_f08 and C descriptors])
  printf 'program p\nuse mpi_f08\nend\n' >conftest.f90
  fortran_include=`$MPIFORT -print-file-name=include 2>&AS_MESSAGE_LOG_FD`
  fortran_version=`$MPIFORT -dumpversion 2>&AS_MESSAGE_LOG_FD`
  AS_IF([$MPIFORT -fsyntax-only conftest.f90 >&AS_MESSAGE_LOG_FD 2>&1 &&
         test -e "$fortran_include/ISO_Fortran_binding.h" && test "${fortran_version%%.*}" -ge 12],
    [HAVE_FORTRAN=yes
     AC_SUBST([FORTRAN_CFLAGS], ["-idirafter $fortran_include"])])
  rm -f conftest.f90
  AC_MSG_RESULT([$HAVE_FORTRAN])])
AS_IF([test $HAVE_FORTRAN = no && test "$enable_fortran" = yes],
  [AC_MSG_ERROR([--enable-fortran needs an MPI whose mpifort wraps gfortran 12 or later; see config.log])])

CONVOY_FIND([hwloc], [`guess_flags "$with_hwloc" hwloc -lhwloc`], [hwloc.h],
  [hwloc_get_api_version()], [libhwloc-dev], [required])

AC_PATH_PROG([NVCC], [nvcc], [], [$with_cuda/bin:$PATH:/usr/local/cuda/bin])
AS_CASE([$with_cuda], [/*], [cuda_prefix=$with_cuda],
  [cuda_prefix=`${NVCC:-false} --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^.. TOP=//p'`])
dnl The toolkit's stub of the driver is for linking alone, and must never be a run path.
for cuda_root in "$cuda_prefix"/targets/* "$cuda_prefix"; do
  test -e "$cuda_root/include/cuda.h" && break
done
: ${CUDA_LIBS="-L$cuda_root/lib/stubs -L$cuda_root/lib64/stubs -L/usr/lib/`$CC -print-multiarch 2>/dev/null`/stubs -lcuda"}
AS_IF([test -z "$NVCC"], [AS_CASE([$with_cuda], [auto | no], [with_cuda=no],
  [AC_MSG_ERROR([--with-cuda: there is no nvcc; name the toolkit's prefix, or set NVCC])])])
AS_CASE([$with_cuda], [/*], [with_cuda=$cuda_root])
CONVOY_FIND([cuda], [-I$cuda_root/include], [cuda.h],
  [_Static_assert(CUDA_VERSION >= 11070, "CUDA 11.7 or later is needed"); cuInit(0)],
  [nvidia-cuda-toolkit], [optional])

AC_ARG_WITH([cuda-arch], [AS_HELP_STRING([--with-cuda-arch=LIST],
  [GPU architectures to build for; the last also as PTX @<:@those of 75,80,90,100,120 that nvcc has@:>@])], [],
  [with_cuda_arch=`${NVCC:-true} --list-gpu-code | sed -nE 's/^sm_(75|80|90|100|120)$/\1/p' | sort -n`])
CUDA_CODE=
for arch in `echo "$with_cuda_arch" | sed 's/sm_//g; s/,/ /g'`; do
  AS_IF([test $HAVE_CUDA = yes && ! "$NVCC" --list-gpu-code | grep -qx "sm_$arch"],
    [AC_MSG_ERROR([--with-cuda-arch: $NVCC cannot build for sm_$arch; see its --list-gpu-code])])
  CUDA_CODE="$CUDA_CODE -gencode arch=compute_$arch,code=sm_$arch"
done
AC_SUBST([CUDA_CODE], ["$CUDA_CODE -gencode arch=compute_$arch,code=compute_$arch"])

CONVOY_FIND([cmocka], [`guess_flags "$with_cmocka" cmocka -lcmocka`], [cmocka.h],
  [assert_true(1)], [libcmocka-dev], [optional])

dnl ---- Output ----

AC_CONFIG_FILES([Makefile environment.sh:scripts/lib/environment.sh.in])
AC_OUTPUT
AC_MSG_NOTICE([Convoy $PACKAGE_VERSION will be installed in $prefix
  MPI: $HAVE_MPI, Fortran: $HAVE_FORTRAN, CUDA: $HAVE_CUDA, cmocka: $HAVE_CMOCKA
  link-time optimisation: $enable_lto, sanitizers: $enable_sanitizers])
