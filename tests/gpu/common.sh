# shellcheck shell=bash
# Chooses the CUDA driver for a GPU test: the stand-in, or with GPU=real the host's own.

# shellcheck source=tests/support/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/lib.sh"

if [[ $HAVE_CUDA != yes ]]; then
    skip "GPU tensors" "this build has no CUDA module; configure it with --with-cuda"
    finish
fi

if [[ ${GPU:-} != real ]]; then
    export LD_LIBRARY_PATH=$BUILD/standin${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    unset CUDA_VISIBLE_DEVICES
    # UCX and MPI are kept from the stand-in. This list replaces the one in Debian's
    # configuration, so it repeats what that leaves out.
    export UCX_MODULES=^cuda OMPI_MCA_accelerator=null OMPI_MCA_btl=^smcuda,uct,openib,ofi
fi

# Whether Open MPI has CUDA support, which conda-forge's configuration turns off.
mpi_has_cuda() {
    local mpi
    mpi=$(ldd "$BUILD/lib/libconvoy-mpi.so.0" | awk '$1 ~ /^libmpi\./ { print $3 }')
    [[ -e ${mpi%/*}/openmpi/mca_accelerator_cuda.so ]]
}

# The cases of bin/gpu that this driver allows.
list_cases() {
    "$BUILD/bin/gpu" --list | if [[ ${GPU:-} == real ]]; then grep -v ^standin_; else cat; fi
}
