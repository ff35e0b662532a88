/* A UCX context and worker, set up to leave the application alone. */
#include "context.h"

#include "base/process.h"
#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>
#include <unistd.h>

/* UCX's default pools for sending and receiving, with room to grow. */
#define PINNED_FOR_PORT (128 * MIB)

/* A context takes a few, and each device some more. */
enum { DESCRIPTORS_FOR_CONTEXT = 32 };

/* One variable, since finding each costs a call. */
static _Thread_local struct {
    const struct log *log;
    int depth;
    bool holds_traps, complaint_is_error;
    char complaint[224];
    fenv_t environment;
} capture;

/* UCX logs to stdout. Its lines about Convoy's contexts go to Convoy's log instead, at debug level
 * since any that matter end up in an error. Lines about the application's own use of UCX pass. */
static ucs_log_func_rc_t handle_log(const char *file, unsigned line, const char *function,
                                    ucs_log_level_t level,
                                    const ucs_log_component_config_t *component, const char *format,
                                    va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    if (!capture.log || level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_WARN)
        return UCS_LOG_FUNC_RC_CONTINUE;
    char text[sizeof capture.complaint];
    (void)vsnprintf(text, sizeof text, format, arguments);
    log_line(capture.log, LOG_DEBUG, "UCX: %s", text);
    /* The first error is the cause. Later ones only say which layers failed with it. */
    if (!capture.complaint_is_error)
        text_escape(capture.complaint, sizeof capture.complaint, text, strlen(text));
    capture.complaint_is_error |= level == UCS_LOG_LEVEL_ERROR;
    return UCS_LOG_FUNC_RC_STOP;
}

static bool has_traps(void)
{
#ifdef __x86_64__ /* fegetexcept would ask only the x87 unit */
    enum { ALL_MASKED = 0x1f80 };
    return (__builtin_ia32_stmxcsr() & ALL_MASKED) != ALL_MASKED;
#else
    return fegetexcept() > 0;
#endif
}

/* A thread that UCX starts meanwhile inherits their absence. */
static void hold_traps(bool hold)
{
    if (unlikely(capture.holds_traps))
        (void)fesetenv(&capture.environment);
    capture.holds_traps = hold && has_traps();
    if (unlikely(capture.holds_traps))
        (void)feholdexcept(&capture.environment);
}

void ucx_forget_complaint(void)
{
    capture.complaint[0] = '\0';
    capture.complaint_is_error = false;
}

void ucx_capture(const struct log *log)
{
    capture.depth += log ? 1 : -1;
    if (capture.depth == (log != NULL)) {
        hold_traps(log != NULL);
        capture.log = log;
    }
    ucx_forget_complaint();
}

bool ucx_fail(const char *action, ucs_status_t status)
{
    error_record(CONVOY_ANY_PEER, "UCX cannot %s: %s", action,
                 capture.complaint[0] ? capture.complaint : ucs_status_string(status));
    return false;
}

static bool is_handled_by_ucx(int number)
{
    struct sigaction action;
    Dl_info handler, ucs;
    return sigaction(number, NULL, &action) == 0 && dladdr((void *)action.sa_handler, &handler) &&
           dladdr((void *)ucs_debug_disable_signal, &ucs) && handler.dli_fbase == ucs.dli_fbase;
}

/* Merely loading UCX takes these signals over, which the application never asked for. */
__attribute__((constructor)) static void restore_process(void)
{
    static const int taken[] = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
    ucs_log_push_handler(handle_log);
    for (size_t i = 0; i < COUNT_OF(taken); i++) {
        bool wanted = getenv(taken[i] == SIGHUP ? "UCX_DEBUG_SIGNO" : "UCX_HANDLE_ERRORS");
        if (!wanted && is_handled_by_ucx(taken[i]))
            ucs_debug_disable_signal(taken[i]);
    }
}

static bool cuda_has_started(void)
{
    int count;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*count_gpus)(int *) = driver ? (int (*)(int *))dlsym(driver, "cuDeviceGetCount") : NULL;
    return count_gpus && count_gpus(&count) == 0;
}

/* Merely loading UCX's CUDA module starts the driver, after which no forked child can use a GPU.
 * A card needs no module to read a window. But modules are loaded once for all who use UCX in a
 * process, so this one is left out only if that spares the start, and if the user has made no
 * choice. */
static void load_modules_once(void)
{
    char chosen[8] = "";
    uct_component_h *components;
    unsigned count;
    if (getenv("UCX_MODULES") || cuda_has_started() ||
        ucs_global_opts_get_value("MODULES", chosen, sizeof chosen) != UCS_OK ||
        strcmp(chosen, "all") != 0 || ucs_global_opts_set_value("MODULES", "^cuda,gda") != UCS_OK)
        return;
    if (uct_query_components(&components, &count) == UCS_OK)
        uct_release_component_list(components);
    ucs_global_opts_set_value("MODULES", "all");
}

void ucx_load_modules(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_modules_once);
}

static ucs_status_t apply_option(ucp_config_t *config, const struct ucx_option *option)
{
    char variable[64];
    text_format(variable, sizeof variable, "UCX_%s", option->key);
    return !option->required && getenv(variable)
               ? UCS_OK
               : ucp_config_modify(config, option->key, option->value);
}

bool ucx_has_descriptors(unsigned count)
{
    if (count == 0)
        return true;
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd < 0) {
        error_record(CONVOY_ANY_PEER, "no file descriptor is left for UCX: %s (ulimit -n)",
                     text_errno(errno));
        return false;
    }
    bool has_rest = ucx_has_descriptors(count - 1);
    close(fd);
    return has_rest;
}

static bool open_context(struct ucx *ucx, const struct ucx_option *options, size_t count)
{
    ucp_config_t *config;
    ucx_load_modules();
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return ucx_fail("read its settings", status);
    /* In that mode a worker reads any address as if it came from a host just like its own. */
    status = ucp_config_modify(config, "UNIFIED_MODE", "n");
    for (size_t i = 0; i < count && status == UCS_OK; i++)
        status = apply_option(config, &options[i]);
    ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
    if (status == UCS_OK)
        status = ucp_init(&parameters, config, &ucx->context);
    ucp_config_release(config);
    return status == UCS_OK || ucx_fail("start", status);
}

static bool open_worker(struct ucx *ucx)
{
    ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucs_status_t status = ucp_worker_create(ucx->context, &parameters, &ucx->worker);
    if (status == UCS_OK)
        status = ucp_worker_get_address(ucx->worker, &ucx->address, &ucx->address_size);
    return status == UCS_OK || ucx_fail("create a worker", status);
}

bool ucx_open(struct ucx *ucx, const struct ucx_option *options, size_t count,
              const struct log *log)
{
    /* UCX may start a thread, which must not take the application's signals either. */
    sigset_t previous;
    process_block_signals(&previous);
    *ucx = (struct ucx){.log = log};
    ucx_capture(log);
    bool opened = ucx_has_descriptors(DESCRIPTORS_FOR_CONTEXT) &&
                  open_context(ucx, options, count) && open_worker(ucx);
    ucx_capture(NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!opened)
        ucx_close(ucx);
    return opened;
}

void ucx_close(struct ucx *ucx)
{
    ucx_capture(ucx->log);
    if (ucx->address)
        ucp_worker_release_address(ucx->worker, ucx->address);
    if (ucx->worker)
        ucp_worker_destroy(ucx->worker);
    if (ucx->context)
        ucp_cleanup(ucx->context);
    ucx_capture(NULL);
}

/* A receiver's buffers must hold what a sender's do, and UCX does not check. Each transport has a
 * default of its own, so these cannot be forced as TCP's are. */
static const char *const agreed_variables[] = {
    "UCX_SEG_SIZE",          "UCX_IB_SEG_SIZE",      "UCX_RC_SEG_SIZE",
    "UCX_RC_VERBS_SEG_SIZE", "UCX_RC_MLX5_SEG_SIZE", "UCX_DC_SEG_SIZE",
    "UCX_DC_MLX5_SEG_SIZE",  "UCX_UD_SEG_SIZE",      "UCX_UD_VERBS_SEG_SIZE",
    "UCX_UD_MLX5_SEG_SIZE",  "UCX_SRD_SEG_SIZE"};

enum { VALUE_SIZE = 32 };

static void read_variable(const char *name, char value[VALUE_SIZE])
{
    const char *text = getenv(name);
    if (!text)
        text = "not set";
    text_escape(value, VALUE_SIZE, text, strlen(text));
}

void ucx_put_address(const struct ucx *ucx, struct writer *offer)
{
    put_block(offer, ucx->address, ucx->address_size);
    for (size_t i = 0; i < COUNT_OF(agreed_variables); i++) {
        char value[VALUE_SIZE];
        read_variable(agreed_variables[i], value);
        put_text(offer, value);
    }
}

static bool variables_agree(struct reader offer)
{
    for (size_t i = 0; i < COUNT_OF(agreed_variables); i++) {
        char here[VALUE_SIZE], there[VALUE_SIZE];
        read_variable(agreed_variables[i], here);
        get_text(&offer, there, sizeof there);
        if (strcasecmp(here, there) != 0) {
            error_record(CONVOY_ANY_PEER,
                         "%s is %s at one end and %s at the other; set it alike on all hosts",
                         agreed_variables[i], here, there);
            return false;
        }
    }
    return true;
}

ucp_ep_h ucx_connect(const struct ucx *ucx, struct reader offer, ucp_err_handler_t on_failure)
{
    struct reader address = get_block(&offer);
    if (address.left > 0 && !variables_agree(offer))
        return NULL;
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = (const ucp_address_t *)address.data,
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = on_failure};
    ucp_ep_h endpoint = NULL;
    ucx_capture(ucx->log);
    ucs_status_t status = address.left == 0 ? UCS_ERR_INVALID_ADDR
                                            : ucp_ep_create(ucx->worker, &parameters, &endpoint);
    bool connected = status == UCS_OK || ucx_fail("connect", status);
    ucx_capture(NULL);
    return connected ? endpoint : NULL;
}

/* This must be known beforehand: UCX retries for ever if it cannot pin its receive buffers. */
static bool can_pin_buffers(void)
{
    struct rlimit limit;
    if (process_can_pin(PINNED_FOR_PORT) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return true;
    error_record(CONVOY_ANY_PEER,
                 "the locked-memory limit (ulimit -l) of %ju KiB does not leave the %zu MiB that "
                 "UCX needs for each port",
                 (uintmax_t)limit.rlim_cur / KIB, PINNED_FOR_PORT / MIB);
    return false;
}

/* The ports that UCX_NET_DEVICES names have been taken into the plan. If it names none, and UCX_TLS
 * allows TCP, UCX would listen on an interface with no gate; so that needs `paths` to insist. */
static const char *choose_device(const char *port, const struct settings *settings)
{
    const char *chosen = getenv("UCX_NET_DEVICES");
    if (!chosen || chosen[0] == '^' || strcmp(chosen, "all") == 0 || strchr(chosen, ':'))
        return port;
    return settings->paths_given || !getenv("UCX_TLS") ? chosen : port;
}

bool ucx_open_port(struct ucx *ucx, const char *port, const struct settings *settings, int peers)
{
    char endpoints[16];
    text_format(endpoints, sizeof endpoints, "%d", peers);
    const struct ucx_option options[] = {
        {"TLS", "ib", false},
        {"NET_DEVICES", choose_device(port, settings), true},
        {"MAX_EAGER_RAILS", "1", true}, /* several would reorder messages */
        /* UCX's estimates may favour reads that copy, and those never end once their link is
           closed. */
        {"PROTOS", "^get/bcopy,get/am/bcopy,get/rndv", true},
        {"NUM_EPS", endpoints, false}, /* with many, dc spares the card a queue for each */
    };
    return can_pin_buffers() && ucx_open(ucx, options, COUNT_OF(options), &settings->log);
}

/* Modules lie beside the library. */
static bool has_module(const char *name)
{
    Dl_info library;
    if (!dladdr((void *)ucp_get_version, &library))
        return false;
    const char *slash = strrchr(library.dli_fname, '/');
    char module[PATH_MAX];
    text_format(module, sizeof module, "%.*s/ucx/libuct_%s.so.0",
                slash ? (int)(slash - library.dli_fname) : 0, library.dli_fname, name);
    return access(module, R_OK) == 0;
}

bool transport_has_srd(void)
{
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    return (major > 1 || minor >= 20) && has_module("ib_efa");
}

/* Only UCX's printed form names the transport in all versions: "lane[0]:  1:tcp/eth0.0 md[1]". */
void ucx_describe(const struct ucx *ucx, ucp_ep_h endpoint, convoy_path_info *info)
{
    char text[4096] = "", transport[32], device[64];
    FILE *stream = fmemopen(text, sizeof text - 1, "w");
    if (!stream)
        return;
    ucx_capture(ucx->log);
    ucp_ep_print_info(endpoint, stream);
    ucx_capture(NULL);
    (void)fclose(stream);
    const char *lane = strstr(text, "lane[0]:");
    if (!lane || sscanf(lane, "lane[0]: %*[0-9]:%31[^/]/%63s", transport, device) != 2)
        return;
    char *path_index = strrchr(device, '.');
    if (path_index)
        *path_index = '\0';
    text_copy(info->transport, sizeof info->transport, transport);
    text_copy(info->device, sizeof info->device, device);
}

struct transport *transport_open(enum path path, const char *device, int family,
                                 const struct settings *settings, int peers)
{
    return path == PATH_RDMA ? ucx_open_rdma(device, settings, peers)
                             : ucx_open_tcp(device, family, settings);
}
