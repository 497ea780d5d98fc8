/* Preloaded over libibverbs, so that real Mooncake takes its RDMA path on the lab's stand-in cards.
 * Every request completes at once and moves no data. Each queue pair prints how it was set up. */

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define CARDS 2
#define DEPTH 4096
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))

struct queue {
    struct ibv_cq cq;
    uint64_t requests[DEPTH];
    unsigned added, taken;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device cards[CARDS] = {{.name = "mlx5_0", .dev_name = "uverbs0"}, {.name = "mlx5_1", .dev_name = "uverbs1"}};
static struct ibv_device *list[] = {&cards[0], &cards[1], NULL};

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    struct queue *queue = (struct queue *)qp->send_cq;
    pthread_mutex_lock(&lock);
    for (; request; request = request->next)
        if (request->send_flags & IBV_SEND_SIGNALED) queue->requests[queue->added++ % DEPTH] = request->wr_id;
    pthread_mutex_unlock(&lock);
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *done) {
    struct queue *queue = (struct queue *)cq;
    int count = 0;
    pthread_mutex_lock(&lock);
    while (count < room && queue->taken != queue->added)
        done[count++] = (struct ibv_wc){.wr_id = queue->requests[queue->taken++ % DEPTH]};
    pthread_mutex_unlock(&lock);
    return count;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) { return 0; }
static int notify(struct ibv_cq *cq, int solicited) { return 0; }

struct ibv_device **ibv_get_device_list(int *count) {
    *count = CARDS;
    return list;
}

void ibv_free_device_list(struct ibv_device **devices) {}
const char *ibv_get_device_name(struct ibv_device *card) { return card->name; }

struct ibv_context *ibv_open_device(struct ibv_device *card) {
    struct ibv_context *context = NEW(ibv_context);
    char path[128];
    snprintf(path, sizeof path, "/dev/infiniband/%s", card->dev_name);
    *context = (struct ibv_context){.device = card, .cmd_fd = open(path, O_RDWR), .async_fd = eventfd(0, 0), .num_comp_vectors = 1};
    context->ops = (struct ibv_context_ops){.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = notify};
    return context;
}

int ibv_close_device(struct ibv_context *context) { return close(context->cmd_fd) | close(context->async_fd); }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.phys_port_cnt = 1, .max_mr_size = 1L << 40, .max_sge = 30};
    limits->max_qp = limits->max_qp_wr = limits->max_cq = limits->max_cqe = 1 << 20;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *answer) {
    struct ibv_port_attr *port = (struct ibv_port_attr *)answer;
    port->state = IBV_PORT_ACTIVE;
    port->max_mtu = port->active_mtu = IBV_MTU_4096;
    port->gid_tbl_len = port->lid = 1;
    port->link_layer = IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1}};
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = port, .gid_type = IBV_GID_TYPE_IB};
    return ibv_query_gid(context, port, index, &entry->gid);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = NEW(ibv_pd);
    domain->context = context;
    return domain;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access) {
    struct ibv_mr *region = NEW(ibv_mr);
    *region = (struct ibv_mr){.context = domain->context, .pd = domain, .addr = address, .length = length, .lkey = 1, .rkey = 1};
    return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t length, uint64_t iova, unsigned access) {
    return ibv_reg_mr(domain, address, length, access);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = NEW(ibv_comp_channel);
    *channel = (struct ibv_comp_channel){.context = context, .fd = eventfd(0, 0)};
    return channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int vector) {
    struct queue *queue = NEW(queue);
    queue->cq = (struct ibv_cq){.context = context, .channel = channel, .cq_context = own, .cqe = size};
    return &queue->cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    static unsigned last_number;
    struct ibv_qp *qp = NEW(ibv_qp);
    *qp = (struct ibv_qp){.context = domain->context, .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq};
    qp->qp_num = __sync_add_and_fetch(&last_number, 1);
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *change, int mask) {
    if (mask & IBV_QP_AV)
        dprintf(1, "queue pair on %s, class %d, level %d\n", qp->context->device->name, change->ah_attr.grh.traffic_class, change->ah_attr.sl);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
