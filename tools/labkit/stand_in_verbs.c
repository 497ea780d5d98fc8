/* Stands in for libibverbs on the lab's nodes: an RDMA write is one UDP datagram, and its acknowledgement another.
 * It is built on the real header, and refuses what a card would, so it does check the kit's use of the interface.
 * /sys/class/infiniband/DEVICE/fault may hold: deaf, mute, cut (both), small-mtu, hang or crash. */
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { KEY = 7, HEADER = 16, LARGEST = 60000 };
struct queue { struct ibv_cq cq; int ready; };
struct pair { struct ibv_qp qp; int socket; struct sockaddr_in peer; };
struct packet { uint64_t address; uint32_t key, size; char data[LARGEST]; };

static int has_fault(struct ibv_context *context, const char *fault)
{
    char path[256], word[32] = "";
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/fault", context->device->name);
    FILE *file = fopen(path, "r");
    if (file) {
        fscanf(file, "%31s", word);
        fclose(file);
    }
    return !strcmp(word, fault);
}

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(64, sizeof *list);
    DIR *folder = opendir("/sys/class/infiniband");
    *count = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            strcpy((list[(*count)++] = calloc(1, sizeof **list))->name, entry->d_name);
    return list;
}

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

static void transmit(struct pair *pair, struct packet *packet)
{
    struct ibv_context *context = pair->qp.context;
    if (has_fault(context, "mute") || has_fault(context, "cut") || (has_fault(context, "small-mtu") && packet->size > 1024))
        return;
    sendto(pair->socket, packet, HEADER + packet->size, 0, (struct sockaddr *)&pair->peer, sizeof pair->peer);
}

static void *receive(void *argument)
{
    struct pair *pair = argument;
    struct packet packet;
    while (recv(pair->socket, &packet, sizeof packet, 0) >= HEADER) {
        if (has_fault(pair->qp.context, "deaf") || has_fault(pair->qp.context, "cut") || pair->qp.state < IBV_QPS_RTR)
            continue;
        if (!packet.size) {
            __atomic_fetch_add(&((struct queue *)pair->qp.send_cq)->ready, 1, __ATOMIC_SEQ_CST);
        } else if (packet.key == KEY) {
            memcpy((void *)packet.address, packet.data, packet.size);
            packet.size = 0;
            transmit(pair, &packet);
        }
    }
    return NULL;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    if (qp->state != IBV_QPS_RTS || request->opcode != IBV_WR_RDMA_WRITE || request->send_flags != IBV_SEND_SIGNALED ||
        request->num_sge != 1 || request->sg_list->lkey != KEY + 1 || request->sg_list->length > LARGEST)
        return EINVAL;
    struct packet packet = {request->wr.rdma.remote_addr, request->wr.rdma.rkey, request->sg_list->length};
    memcpy(packet.data, (void *)request->sg_list->addr, packet.size);
    transmit((struct pair *)qp, &packet);
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completion)
{
    struct queue *queue = (struct queue *)cq;
    if (!__atomic_load_n(&queue->ready, __ATOMIC_SEQ_CST))
        return 0;
    __atomic_fetch_sub(&queue->ready, 1, __ATOMIC_SEQ_CST);
    memset(completion, 0xff, sizeof *completion);
    completion->status = IBV_WC_SUCCESS;
    return 1;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = calloc(1, sizeof *context);
    *context = (struct ibv_context){.device = device, .ops = {.post_send = post_send, .poll_cq = poll_cq}};
    if (has_fault(context, "crash"))
        _exit(139);
    while (has_fault(context, "hang"))
        sleep(1);
    return context;
}

/* A port's LID is its node's number. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *result)
{
    char host[64];
    gethostname(host, sizeof host);
    *(struct ibv_port_attr *)result = (struct ibv_port_attr){
        .active_mtu = IBV_MTU_4096, .lid = atoi(host + 1), .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) { return 0; }

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *domain = calloc(1, sizeof *domain);
    domain->context = context;
    return domain;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access)
{
    struct ibv_mr *region = malloc(sizeof *region);
    *region = (struct ibv_mr){.addr = address, .lkey = KEY + 1, .rkey = access & IBV_ACCESS_REMOTE_WRITE ? KEY : 0};
    return region;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int vector)
{
    return calloc(1, sizeof(struct queue));
}

/* A queue pair's number is its UDP port. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    if (wanted->qp_type != IBV_QPT_RC)
        return errno = EINVAL, NULL;
    struct pair *pair = calloc(1, sizeof *pair);
    struct sockaddr_in own = {AF_INET};
    socklen_t size = sizeof own;
    pthread_t thread;
    pair->socket = socket(AF_INET, SOCK_DGRAM, 0);
    bind(pair->socket, (struct sockaddr *)&own, size);
    getsockname(pair->socket, (struct sockaddr *)&own, &size);
    pair->qp = (struct ibv_qp){.context = domain->context, .send_cq = wanted->send_cq, .qp_num = ntohs(own.sin_port)};
    pthread_create(&thread, NULL, receive, pair);
    return &pair->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    static const int needed[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                        IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC};
    if (wanted->qp_state != qp->state + 1 || mask != (IBV_QP_STATE | needed[wanted->qp_state]))
        return EINVAL;
    if (wanted->qp_state == IBV_QPS_RTR) {
        if (wanted->path_mtu != IBV_MTU_4096 || wanted->ah_attr.port_num != 1)
            return EINVAL;
        struct in_addr host = {htonl((10 << 24 | 78 << 16) + 10 + wanted->ah_attr.dlid)};
        ((struct pair *)qp)->peer = (struct sockaddr_in){AF_INET, htons(wanted->dest_qp_num), host};
    }
    qp->state = wanted->qp_state;
    return 0;
}
