/* A stand-in libnvidia-ml.so.1 for the real binding to load. driver.py scripts it, and generates
 * state.h. With OLD_DRIVER it lacks the symbols that came after 2021. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "state.h"

typedef unsigned u32;
typedef unsigned long long u64;
enum { OK, UNINITIALIZED, BAD_ARGUMENT, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NOT_LOADED = 9, TIMEOUT, LOST = 15 };
enum { COMPUTES, DRAWS, MPS_CLIENT };
enum { STALL = -1, HANG = -2, CRASH = -3, MIB = 1 << 20, U32 = 1, U64 = 3 };

static volatile State *state;
static double generation;

static double clock_s(clockid_t id) {
    struct timespec t;
    clock_gettime(id, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static double now(void) { return clock_s(CLOCK_REALTIME) - state->origin_s; }
static double stamp_origin(void) { return state->stamps_from_boot ? 1000 : state->origin_s; }
static u64 to_stamp(double t) { return llround((t + stamp_origin()) * 1e6); }

/* Seconds for which the card has been in the working part of its period. */
static double working_s(Card *c, double t) {
    double on = c->duty * c->period_s;
    return floor(t / c->period_s) * on + fmin(t - floor(t / c->period_s) * c->period_s, on);
}
static double share(Card *c, double from, double to) {
    return (working_s(c, to) - working_s(c, from)) / (to - from);
}
static double watts(Card *c, double from, double to) {
    return c->idle_watts + (c->busy_watts - c->idle_watts) * share(c, from, to);
}

#define EACH_INSTANCE(i, card) \
    for (Card *i = (Card *)state->instances; i < (Card *)(&state->instances + 1); i++) \
        if ((card)->mig && !strcmp(i->card_uuid, (card)->uuid))
static int is_instance(Card *c) { return c >= state->instances; }
static Card *card_of(Card *instance) {
    for (Card *c = (Card *)state->cards; c < state->cards + (int)state->gpu_count; c++)
        if (c->mig && !strcmp(instance->card_uuid, c->uuid)) return c;
    return 0;
}
/* The whole of a MIG card takes privileges. Its instances take none. */
static int is_forbidden(Card *c) { return c->mig && state->unprivileged; }
static int takes_instances(const char *call) {
    const char *calls[] = {"UUID", "GetName", "InstanceId", "MemoryInfo", "RunningProcesses", "ProcessUtilization", "GpmMetrics"};
    for (u32 i = 0; i < sizeof calls / sizeof *calls; i++)
        if (strstr(call, calls[i])) return 1;
    return 0;
}

static int fault(Card *card, const char *call) {
    if (card && is_instance(card) && !(takes_instances(call) && (card = card_of(card)))) return BAD_ARGUMENT;
    int gpu = card ? card - state->cards : -1;
    for (u32 i = 0; i < sizeof state->rules / sizeof(Rule); i++) {
        volatile Rule *r = &state->rules[i];
        if (!r->fault || (r->gpu != -1 && r->gpu != gpu)) continue;
        if (r->call[0] != '*' && strcmp((char *)r->call, call)) continue;
        int kind = r->fault;
        if (kind == CRASH) raise(SIGSEGV);
        while (kind == HANG) pause();
        if (kind > 0) return kind;
        while (r->fault == STALL) usleep(5000);
    }
    return generation == state->generation ? OK : UNINITIALIZED;
}
#define ENTER(card) do { int code = fault(card, __func__); if (code) return code; } while (0)
#define GETTER(name, type, value) int name(Card *c, type *out) { ENTER(c); *out = value; return OK; }

int nvmlInitWithFlags(u32 flags) {
    int file = open(getenv("STANDIN_DRIVER"), O_RDWR);
    if (file < 0) return NOT_LOADED;
    state = mmap(0, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    generation = state->generation;
    state->inits++;
    puts("WARNING: infoROM is corrupted at gpu 0000:00:00.0"); /* as the real one may */
    fflush(stdout);
    ENTER(0);
    return OK;
}
const char *nvmlErrorString(int code) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, u32 size) { ENTER(0); strcpy(out, "580.178.04"); return OK; }
int nvmlDeviceGetCount_v2(u32 *out) { ENTER(0); *out = state->gpu_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(u32 index, Card **out) {
    if (index >= state->gpu_count) return BAD_ARGUMENT;
    *out = (Card *)&state->cards[index];
    ENTER(*out);
    return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    for (int i = 0; i < state->gpu_count; i++) /* nvml.h: "if any GPU has fallen off the bus" */
        if (fault((Card *)&state->cards[i], __func__) == LOST) return LOST;
    for (int i = 0; i < state->gpu_count; i++) {
        *out = (Card *)&state->cards[i];
        if (!strcmp((*out)->uuid, uuid)) { ENTER(*out); return OK; }
    }
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(Card *c, char *out, u32 size) { ENTER(c); strcpy(out, c->uuid); return OK; }
int nvmlDeviceGetName(Card *c, char *out, u32 size) { ENTER(c); strcpy(out, c->name); return OK; }
int nvmlDeviceGetPciInfo_v3(Card *c, char *out) {
    ENTER(c);
    sprintf(out + 36, "00000000:%02X:00.0", (int)(c - state->cards) + 1);
    return OK;
}
int nvmlDeviceGetMigMode(Card *c, u32 *current, u32 *pending) { ENTER(c); *current = *pending = c->mig; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Card *c, u32 index, Card **out) {
    ENTER(c);
    EACH_INSTANCE(instance, c) if (!index--) { *out = instance; return OK; }
    return NOT_FOUND;
}
GETTER(nvmlDeviceGetMaxMigDeviceCount, u32, c->mig ? 7 : 0)
GETTER(nvmlDeviceGetGpuInstanceId, u32, c->gpu_instance)
GETTER(nvmlDeviceGetComputeInstanceId, u32, c->compute_instance)

GETTER(nvmlDeviceGetEnforcedPowerLimit, u32, c->limit_watts * 1000)
GETTER(nvmlDeviceGetPowerUsage, u32, lround(watts(c, now() - 0.02, now()) * 1000))
GETTER(nvmlDeviceGetTotalEnergyConsumption, u64, (c->energy_origin_j + watts(c, 0, now()) * now()) * 1000)
GETTER(nvmlDeviceGetFanSpeed, u32, c->fan)
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, u32, c->pcie_generation)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, u32, c->pcie_lanes)
GETTER(nvmlDeviceGetPcieReplayCounter, u32, c->pcie_replays)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, c->reasons)
int nvmlDeviceGetEncoderUtilization(Card *c, u32 *out) { ENTER(c); *out = c->encoder; return c->mig ? UNSUPPORTED : OK; }
int nvmlDeviceGetDecoderUtilization(Card *c, u32 *out) { ENTER(c); *out = c->decoder; return c->mig ? UNSUPPORTED : OK; }
int nvmlDeviceGetTemperature(Card *c, u32 sensor, u32 *out) { ENTER(c); *out = c->celsius; return OK; }
int nvmlDeviceGetClockInfo(Card *c, u32 kind, u32 *out) { ENTER(c); *out = kind == 2 ? c->memory_mhz : c->sm_mhz; return OK; }
int nvmlDeviceGetPcieThroughput(Card *c, u32 is_rx, u32 *out) { ENTER(c); *out = c->pcie_mib_per_s * 1024 * (1 + is_rx); return OK; }
int nvmlDeviceGetTotalEccErrors(Card *c, u32 uncorrected, u32 lifetime, u64 *out) {
    ENTER(c);
    *out = uncorrected ? c->ecc_uncorrected : c->ecc_corrected;
    return lifetime ? UNSUPPORTED : OK;
}
int nvmlDeviceGetRemappedRows(Card *c, u32 *corrected, u32 *uncorrected, u32 *pending, u32 *failed) {
    ENTER(c);
    *corrected = c->remapped_corrected, *uncorrected = c->remapped_rows, *pending = c->remap_pending, *failed = c->remap_failed;
    return c->mig ? UNSUPPORTED : OK;
}
int nvmlDeviceGetUtilizationRates(Card *c, u32 *out) {
    ENTER(c);
    out[0] = lround(c->utilization * share(c, now() - 0.2, now()));
    out[1] = out[0] / 2;
    return c->mig ? UNSUPPORTED : OK;
}
int nvmlDeviceGetMemoryInfo(Card *c, u64 *out) {
    ENTER(c);
    out[0] = c->total_mib * MIB, out[2] = (c->used_mib + c->reserved_mib) * MIB, out[1] = out[0] - out[2];
    return is_forbidden(c) ? NO_PERMISSION : OK;
}

typedef struct { u64 stamp, value; } Sample;
int nvmlDeviceGetSamples(Card *c, u32 is_utilization, u64 since, u32 *type, u32 *count, Sample *out) {
    ENTER(c);
    if (is_utilization && c->mig) return UNSUPPORTED;
    double step = is_utilization ? 0.2 : 0.02, newest = floor(now() / step);
    u32 depth = is_utilization ? 70 : 120, found = 0;
    *type = U32;
    if (!out) { *count = depth; return OK; }
    if (*count < depth) return TOO_SMALL;
    for (double n = newest - depth + 1; n <= newest; n++) {
        double t = n * step;
        if (to_stamp(t) <= since) continue;
        double value = is_utilization ? c->utilization * share(c, t - step, t) : watts(c, t - step, t) * 1000;
        out[found++] = (Sample){to_stamp(t), lround(value)};
    }
    *count = found;
    return found ? OK : NOT_FOUND;
}

/* The counter of a GeForce also runs while it idles, though its reasons name no power cap. */
static double capped_s(Card *c) {
    double worked_s = c->utilization ? working_s(c, now()) : 0;
    return ((u64)c->reasons & 4 ? worked_s : 0) + (c->counts_idle_as_capped ? now() - worked_s : 0);
}
typedef struct { u32 id, scope; int64_t stamp, latency; u32 type, status; u64 value; } Field;
int nvmlDeviceGetFieldValues(Card *c, int count, Field *f) {
    ENTER(c);
    for (; count--; f++) {
        f->type = U64, f->status = OK;
        if (f->id == 74) f->value = capped_s(c) * 1e9;
        else if (f->id == 82) f->type = U32, f->value = c->memory_celsius;
        else if ((f->id == 138 || f->id == 139) && f->scope == ~0u && c->nvlink_mib_per_s)
            f->value = c->nvlink_mib_per_s * 1024 * now() * (f->id - 137);
        else f->status = UNSUPPORTED;
    }
    return OK;
}

typedef struct { u32 pid; u64 memory; u32 instances[2]; } ProcessInfo;
static void add_processes(Card *c, int kind, u32 room, u32 *count, ProcessInfo *out) {
    for (Process *p = c->processes; p < c->processes + (int)c->process_count; p++)
        if (p->kind == kind && ++*count <= room)
            out[*count - 1] = (ProcessInfo){p->pid, p->memory_mib < 0 ? ~0ull : (u64)(p->memory_mib * MIB)};
}
static int list_processes(Card *c, int kind, u32 *count, ProcessInfo *out) {
    if (is_forbidden(c)) return NO_PERMISSION;
    u32 room = *count;
    *count = 0;
    add_processes(c, kind, room, count, out);
    EACH_INSTANCE(instance, c) add_processes(instance, kind, room, count, out);
    return *count > room ? TOO_SMALL : OK;
}
#define LISTER(name, kind) \
    int name(Card *c, u32 *count, ProcessInfo *out) { ENTER(c); return list_processes(c, kind, count, out); }
LISTER(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTES)
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v2, DRAWS)
LISTER(nvmlDeviceGetMPSComputeRunningProcesses_v2, MPS_CLIENT)

typedef struct { u32 pid; u64 stamp; u32 sm, memory, encoder, decoder; } ProcessSample;
int nvmlDeviceGetProcessUtilization(Card *c, ProcessSample *out, u32 *count, u64 since) {
    ENTER(c);
    if (c->mig || is_instance(c)) return UNSUPPORTED;
    if (!out) { *count = 32; return TOO_SMALL; }
    double to = now(), from = fmax(since / 1e6 - stamp_origin(), to - 14);
    *count = 0;
    for (Process *p = c->processes; p < c->processes + (int)c->process_count; p++)
        if (p->utilization && from < to)
            out[(*count)++] = (ProcessSample){p->pid, to_stamp(to), lround(p->utilization * share(c, from, to))};
    return *count ? OK : NOT_FOUND;
}

typedef struct { Card *card; u32 seen; } EventSet;
typedef struct { Card *card; u64 type, data; u32 gpu_instance, compute_instance; } Event;
int nvmlEventSetCreate(EventSet **out) { ENTER(0); *out = calloc(1, sizeof(EventSet)); return OK; }
int nvmlEventSetFree(EventSet *set) { free(set); return OK; }
int nvmlDeviceRegisterEvents(Card *c, u64 types, EventSet *set) {
    ENTER(c);
    *set = (EventSet){c, c->xid_count};
    return types == 8 ? OK : UNSUPPORTED;
}
int nvmlEventSetWait_v2(EventSet *set, Event *out, u32 timeout_ms) {
    do {
        for (volatile Card *c = set->card; set->seen == c->xid_count; timeout_ms -= 200) {
            if (timeout_ms < 200) return TIMEOUT;
            usleep(200000);
        }
        u32 next = set->seen++ % 256;
        *out = (Event){set->card, 8, set->card->xids[next], set->card->xid_instances[next], ~0u};
    } while (out->gpu_instance != ~0u && is_forbidden(set->card));
    return OK;
}

#ifndef OLD_DRIVER
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, c->reasons)
LISTER(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTES)
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v3, DRAWS)
LISTER(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS_CLIENT)
int nvmlDeviceGetMemoryInfo_v2(Card *c, u64 *out) {
    ENTER(c);
    out[1] = c->total_mib * MIB, out[2] = c->reserved_mib * MIB, out[4] = c->used_mib * MIB;
    out[3] = out[1] - out[2] - out[4];
    return is_forbidden(c) ? NO_PERMISSION : OK;
}

typedef struct { Card *card; double t; } Snapshot;
typedef struct { u32 id, status; double value; char *names[3]; } GpmMetric;
typedef struct { u32 version, count; Snapshot *first, *second; GpmMetric metrics[]; } GpmRequest;
int nvmlGpmQueryDeviceSupport(Card *c, u32 *out) { ENTER(c); out[1] = c->has_gpm; return OK; }
int nvmlGpmSampleAlloc(Snapshot **out) { *out = calloc(1, sizeof(Snapshot)); return OK; }
int nvmlGpmSampleFree(Snapshot *snapshot) { free(snapshot); return OK; }
int nvmlGpmSampleGet(Card *c, Snapshot *out) { ENTER(c); *out = (Snapshot){c, now()}; return OK; }
int nvmlGpmMigSampleGet(Card *c, u32 gpu_instance, Snapshot *out) {
    ENTER(c);
    EACH_INSTANCE(i, c) if (i->gpu_instance == gpu_instance) { *out = (Snapshot){i, now()}; return OK; }
    return BAD_ARGUMENT;
}
int nvmlGpmMetricsGet(GpmRequest *request) {
    Card *c = request->second->card;
    ENTER(c);
    if (request->second->t - request->first->t <= 0.1) return BAD_ARGUMENT;
    double working = share(c, request->first->t, request->second->t);
    for (GpmMetric *m = request->metrics; m < request->metrics + request->count; m++) {
        m->status = c->mig && m->id < 20 ? UNSUPPORTED : OK;
        switch (m->id) {
        case 1: m->value = c->utilization * working; break;
        case 2: m->value = c->sm * working; break;
        case 3: m->value = c->sm * working / 2; break;
        case 5: m->value = c->sm * working / 4; break;
        case 10: m->value = c->sm * working / 5; break;
        case 20: case 21: m->value = c->pcie_mib_per_s * (m->id - 19); break;
        case 60: case 61: m->value = c->nvlink_mib_per_s * (62 - m->id); break;
        default: m->status = UNSUPPORTED;
        }
    }
    return OK;
}
#endif
