/* The doctor's checks of UCX, MPI and the GPU driver: their versions, and what each can do. */
#include "doctor.h"

#include "../ucx_glue/context.h"
#include "gpu/driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void check_ucx(struct findings *findings)
{
    struct ucx ucx;
    struct log log = {.level = LOG_ERROR};
    /* Its TCP would listen on every interface, open to anybody. */
    if (!ucx_open(&ucx, &(struct ucx_option){"TLS", "^tcp", true}, 1, &log)) {
        /* Convoy names the devices for each path, and may well get past this. */
        findings_add(findings, LEVEL_WARNING, "ucx",
                     "See which paths work, below; ucx_info -d shows UCX's devices.",
                     "UCX %s with all its devices: %s", ucp_get_version_string(),
                     convoy_last_error());
        return;
    }
    findings_add(findings, LEVEL_OK, "ucx", NULL, "UCX %s, %s EFA", ucp_get_version_string(),
                 transport_has_srd() ? "with" : "without");
    ucx_close(&ucx);
}

/* Beside the command, as in a build tree or under one prefix; or else where the loader finds it. */
static void *load_module(const char *file)
{
    char path[PATH_MAX] = "";
    char *slash = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
    if (slash)
        text_format(slash, sizeof path - (size_t)(slash - path), "/../lib/%s", file);
    return dlopen(access(path, F_OK) == 0 ? path : file, RTLD_NOW | RTLD_GLOBAL);
}

const struct doctor_module *load_mpi(void)
{
    void *module = load_module(DOCTOR_MODULE_FILE);
    const struct doctor_module *mpi = module ? dlsym(module, DOCTOR_MODULE_SYMBOL) : NULL;
    if (!mpi)
        error_record(CONVOY_ANY_PEER, "MPI cannot be loaded: %s", dlerror());
    return mpi;
}

void check_started_mpi(struct findings *findings, const struct doctor_module *mpi)
{
    char version[128];
    bool has_cuda;
    mpi->describe(version, sizeof version, &has_cuda);
    findings_add(findings, LEVEL_OK, "mpi", NULL, "%s, %s CUDA memory", version,
                 has_cuda ? "with" : "without");
}

/* MPI knows what it supports only once it has started. */
void check_mpi_alone(struct findings *findings)
{
    int rank, size;
    const struct doctor_module *mpi = load_mpi();
    if (!mpi) {
        findings_add(findings, LEVEL_NOTE, "mpi",
                     "Only convoy_init_mpi needs it: install Open MPI, and build Convoy with it.",
                     "%s", convoy_last_error());
        return;
    }
    setenv("OMPI_MCA_ess_singleton_isolated", "1", false); /* Open MPI 4 would start a daemon */
    mpi->start(&rank, &size);
    check_started_mpi(findings, mpi);
    mpi->finish();
}

static void describe_gpus(struct findings *findings, int count, void *module)
{
    const struct driver *driver = dlsym(module, DRIVER_SYMBOL);
    if (!driver || strcmp(driver->version, CONVOY_VERSION) != 0) {
        findings_add(findings, LEVEL_WARNING, "gpu", "Install Convoy again.",
                     DRIVER_MODULE " is of another version");
        return;
    }
    int version, compiler;
    driver->find_releases(&version, &compiler);
    findings_add(findings, LEVEL_OK, "gpu", NULL, "%s, with a driver for CUDA %d.%d",
                 format_count((size_t)count, "GPU").text, version / 1000, version % 1000 / 10);
    if (version / 1000 < compiler / 1000)
        findings_add(findings, LEVEL_WARNING, "gpu",
                     "Update the driver, or build Convoy with an older toolkit.",
                     "the driver is too old for Convoy's kernels, which are from CUDA %d.%d",
                     compiler / 1000, compiler % 1000 / 10);
}

/* Counting GPUs creates no context on any. */
void check_gpus(struct findings *findings)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) {
        findings_add(findings, LEVEL_OK, "gpu", NULL, "no CUDA driver");
        return;
    }
    int (*start)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*count_gpus)(int *) = (int (*)(int *))dlsym(driver, "cuDeviceGetCount");
    int count = 0, error = start && count_gpus ? start(0) : -1;
    void *module;
    if (error || (error = count_gpus(&count)))
        findings_add(findings, LEVEL_NOTE, "gpu",
                     "If there should be one, see nvidia-smi and CUDA_VISIBLE_DEVICES.",
                     "the CUDA driver offers no GPU (error %d)", error);
    else if (!(module = load_module(DRIVER_MODULE)))
        findings_add(findings, LEVEL_WARNING, "gpu", "Configure Convoy with --with-cuda.",
                     "this host has %s, but this build takes no GPU tensors: %s",
                     format_count((size_t)count, "GPU").text, dlerror());
    else
        describe_gpus(findings, count, module);
}
