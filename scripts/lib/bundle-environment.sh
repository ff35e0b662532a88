# shellcheck shell=bash
# A GPU bundle's environment.sh: points everything at the folder that it was unpacked in.
BUILD=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export BUILD HAVE_CUDA=yes MPIRUN=$BUILD/bin/mpirun OMPI_PRTERUN=$BUILD/bin/prterun
export OPAL_PREFIX=$BUILD PRTE_PREFIX=$BUILD PMIX_PREFIX=$BUILD
export PATH=$BUILD/bin:$PATH
export LD_LIBRARY_PATH=$BUILD/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64

# One host needs no remote shell, and this one may have none.
export PRTE_MCA_plm_ssh_agent=false

# Without a network card Open MPI would pass over UCX, and with it over CUDA IPC.
export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any
