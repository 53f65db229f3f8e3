/* Pauses a program at each ggml graph, and executes the commands of tracing.py on it.
 *
 * Preload it as a shared library, or compile it with -DTTSCONFORM_STATIC and link it with --wrap.
 * Without TTSCONFORM_SOCKET in the environment, every call goes straight to ggml.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The fields of ggml_tensor that precede its name. describe_tensor verifies them. */
struct tensor {
    int32_t type;
    void *buffer;
    int64_t shape[4];
    size_t strides[4];
    int32_t op;
    int32_t parameters[16];
    int32_t flags;
    struct tensor *sources[10];
    struct tensor *view_source;
    size_t view_offset;
    void *data;
};

struct description {
    struct tensor fields;
    char name[64], op[32], base_op[32], type[16];
    int32_t is_valid, is_weight, is_host, padding;
};

struct graph_view { void *opaque[64]; }; /* larger than any ggml_cgraph */

struct session {
    int socket;
    void *graph;
    struct tensor *last_node; /* of the range that is being computed; NULL before the first command */
};

enum command { DESCRIBE, READ, COMPUTE, FINISH };
enum { USAGE_WEIGHTS = 1 };
typedef bool (*eval_callback)(struct tensor *, bool, void *);

#ifdef TTSCONFORM_STATIC
#define HOOK(name) __wrap_##name
#define REAL(name) ({ extern __typeof__(name) __real_##name; __real_##name; })
#define GGML(name) name

static const char *socket_path;

/* Remove the variable, so that the preloaded hook does not also pause a shared ggml. */
__attribute__((constructor)) static void take_socket_path(void) {
    socket_path = getenv("TTSCONFORM_SOCKET");
    unsetenv("TTSCONFORM_SOCKET");
}

static const char *get_socket_path(void) { return socket_path; }
#else
#define HOOK(name) name
#define REAL(name) ({ static void *address; (__typeof__(name) *)(address ?: (address = find_symbol(#name))); })
#define GGML(name) REAL(name)

static const char *get_socket_path(void) { return getenv("TTSCONFORM_SOCKET"); }

static void *find_symbol(const char *name) {
    void *address = dlsym(RTLD_NEXT, name);
    /* A language binding loads ggml outside the global scope. */
    void *library = address ? NULL : dlopen("libggml-base.so.0", RTLD_LAZY | RTLD_NOLOAD);
    if (library) address = dlsym(library, name);
    if (!address) {
        fprintf(stderr, "ttsconform: the program's ggml does not export %s\n", name);
        _exit(1);
    }
    return address;
}
#endif

const char *ggml_get_name(struct tensor *), *ggml_op_desc(struct tensor *), *ggml_op_name(int);
const char *ggml_type_name(int), *ggml_commit(void);
void *ggml_get_data(struct tensor *), *ggml_backend_reg_get_proc_address(void *, const char *);
int64_t ggml_nelements(struct tensor *);
int ggml_graph_n_nodes(void *), ggml_backend_buffer_get_usage(void *);
struct tensor **ggml_graph_nodes(void *);
struct graph_view ggml_graph_view(void *, int, int);
bool ggml_backend_buffer_is_host(void *);
void ggml_backend_sched_set_eval_callback(void *, eval_callback, void *);
int ggml_backend_graph_compute(void *, void *), ggml_backend_graph_compute_async(void *, void *);
int ggml_backend_sched_graph_compute(void *, void *), ggml_backend_sched_graph_compute_async(void *, void *);

static _Thread_local bool is_tracing; /* ggml's entry points call each other */

static void transfer_bytes(int socket, void *data, size_t size, bool is_send) {
    for (char *next = data; size;) {
        ssize_t count = is_send ? send(socket, next, size, MSG_NOSIGNAL) : recv(socket, next, size, 0);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) _exit(1); /* the tracer has exited */
        next += count;
        size -= count;
    }
}

static struct description describe_tensor(struct tensor *tensor) {
    struct description result = {.fields = *tensor};
    int64_t *shape = tensor->shape;
    if (GGML(ggml_get_name)(tensor) != (char *)(tensor + 1)) return result;
    if (GGML(ggml_get_data)(tensor) != tensor->data) return result;
    if (GGML(ggml_nelements)(tensor) != shape[0] * shape[1] * shape[2] * shape[3]) return result;
    result.is_valid = true;
    snprintf(result.name, sizeof result.name, "%s", GGML(ggml_get_name)(tensor));
    snprintf(result.op, sizeof result.op, "%s", GGML(ggml_op_desc)(tensor));
    snprintf(result.base_op, sizeof result.base_op, "%s", GGML(ggml_op_name)(tensor->op));
    snprintf(result.type, sizeof result.type, "%s", GGML(ggml_type_name)(tensor->type));
    result.is_host = !tensor->buffer || GGML(ggml_backend_buffer_is_host)(tensor->buffer);
    result.is_weight = tensor->buffer && GGML(ggml_backend_buffer_get_usage)(tensor->buffer) == USAGE_WEIGHTS;
    return result;
}

static void send_descriptions(int socket, size_t count) {
    struct tensor **tensors = malloc(count * sizeof *tensors);
    struct description *descriptions = malloc(count * sizeof *descriptions);
    transfer_bytes(socket, tensors, count * sizeof *tensors, false);
    for (size_t index = 0; index < count; index++) descriptions[index] = describe_tensor(tensors[index]);
    transfer_bytes(socket, descriptions, count * sizeof *descriptions, true);
    free(descriptions);
    free(tensors);
}

static void send_graph(struct session *session) {
    struct { uint64_t node_count; char commit[64], library[4096]; } header = {0};
    header.node_count = GGML(ggml_graph_n_nodes)(session->graph);
    snprintf(header.commit, sizeof header.commit, "%s", GGML(ggml_commit)());
#ifndef TTSCONFORM_STATIC
    Dl_info info;
    if (dladdr(GGML(ggml_op_name), &info) && !realpath(info.dli_fname, header.library)) header.library[0] = 0;
#endif
    transfer_bytes(session->socket, &header, sizeof header, true);
    struct tensor **nodes = GGML(ggml_graph_nodes)(session->graph);
    transfer_bytes(session->socket, nodes, header.node_count * sizeof *nodes, true);
}

/* Return the node count to compute up to, or 0 when the tracer has finished with the graph. */
static int serve_commands(struct session *session) {
    for (;;) {
        uint64_t command[3];
        transfer_bytes(session->socket, command, sizeof command, false);
        switch (command[0]) {
        case DESCRIBE: send_descriptions(session->socket, command[1]); break;
        case READ: transfer_bytes(session->socket, (void *)command[1], command[2], true); break;
        case COMPUTE: return command[1];
        case FINISH: return 0;
        }
    }
}

static bool open_session(struct session *session) {
    const char *path = get_socket_path();
    if (!path || is_tracing || !GGML(ggml_graph_n_nodes)(session->graph)) return false;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    session->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(session->socket, (struct sockaddr *)&address, sizeof address)) {
        perror("ttsconform: cannot connect to TTSCONFORM_SOCKET");
        _exit(1);
    }
    is_tracing = true;
    return true;
}

static void close_session(struct session *session) {
    close(session->socket);
    is_tracing = false;
}

static int trace_backend(int (*compute)(void *, void *), void *backend, void *graph) {
    struct session session = {.graph = graph};
    if (!open_session(&session)) return compute(backend, graph);
    send_graph(&session);
    int status = 0;
    for (int start = 0, end; !status && (end = serve_commands(&session)); start = end) {
        struct graph_view view = GGML(ggml_graph_view)(graph, start, end);
        status = REAL(ggml_backend_graph_compute)(backend, &view);
    }
    close_session(&session);
    return status;
}

/* The scheduler asks whether to pause after each node, and calls again once it has computed that node. */
static bool observe_node(struct tensor *node, bool is_query, void *data) {
    struct session *session = data;
    if (!session->last_node) send_graph(session); /* only now are its tensors allocated */
    if (!session->last_node || !is_query) {
        int end = serve_commands(session);
        if (end) session->last_node = GGML(ggml_graph_nodes)(session->graph)[end - 1];
    }
    return !is_query || node == session->last_node;
}

static int trace_scheduler(int (*compute)(void *, void *), void *scheduler, void *graph) {
    struct session session = {.graph = graph};
    if (!open_session(&session)) return compute(scheduler, graph);
    GGML(ggml_backend_sched_set_eval_callback)(scheduler, observe_node, &session);
    int status = compute(scheduler, graph);
    GGML(ggml_backend_sched_set_eval_callback)(scheduler, NULL, NULL);
    close_session(&session);
    return status;
}

int HOOK(ggml_backend_graph_compute)(void *backend, void *graph) {
    return trace_backend(REAL(ggml_backend_graph_compute), backend, graph);
}

int HOOK(ggml_backend_graph_compute_async)(void *backend, void *graph) {
    return trace_backend(REAL(ggml_backend_graph_compute_async), backend, graph);
}

int HOOK(ggml_backend_sched_graph_compute)(void *scheduler, void *graph) {
    return trace_scheduler(REAL(ggml_backend_sched_graph_compute), scheduler, graph);
}

int HOOK(ggml_backend_sched_graph_compute_async)(void *scheduler, void *graph) {
    return trace_scheduler(REAL(ggml_backend_sched_graph_compute_async), scheduler, graph);
}

/* Hide the CPU backend's extra buffer types, which rearrange weights into layouts that cannot be read. */
void *HOOK(ggml_backend_reg_get_proc_address)(void *registry, const char *name) {
    if (get_socket_path() && !strcmp(name, "ggml_backend_dev_get_extra_bufts")) return NULL;
    return REAL(ggml_backend_reg_get_proc_address)(registry, name);
}
