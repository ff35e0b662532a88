# shellcheck shell=bash
# Jobs on the hosts that make_hosts makes.

# shellcheck source=scripts/lib/hosts.sh
source "$SOURCE/scripts/lib/hosts.sh"

ON_HOST=$SOURCE/scripts/lib/on-host

# The options with which mpirun starts ranks there.
if (($(mpi_major_version) >= 5)); then
    ON_HOSTS=(--prtemca plm_ssh_agent "$ON_HOST" --prtemca plm_ssh_no_tree_spawn 1)
else
    ON_HOSTS=(--mca plm_rsh_agent "$ON_HOST" --mca plm_rsh_no_tree_spawn 1)
fi
ON_HOSTS+=(--bind-to none)
