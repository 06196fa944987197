/* A stand-in libnvidia-ml.so.1. The real pynvml loads it, so its structs and calls are tested.
 *
 * $STANDIN_NVML names a file of KEY=VALUE lines, read again whenever it changes; the last line
 * for a key wins. "2.width=8" is GPU 2's, "width=16" is every GPU's, and "2.link.5=0" is that
 * of its link 5. A key that is absent is not supported. A value is a number, some text, or:
 *   !15       fail with this nvmlReturn_t
 *   !hang     never return          !crash   die of SIGSEGV
 *   a|b       a at the first reading in a process, b after that
 * Other keys: init, init_ms, count, delay_ms (of each call), calls (a file that gets each call's
 * name), lost=1, and batch=0 for a driver whose field values are all unsupported.
 *
 * $STANDIN_DEV names a folder of nvidiaN files. As the driver does, we then leave out a GPU whose
 * file a device cgroup denies, and number the others from 0.
 */
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, BAD_ARGUMENT = 2, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, LOST = 15,
       BAD_VERSION = 25, NONE = -1, SLOTS = 4096 };
typedef unsigned long long u64;
typedef void *Device; /* the GPU's index plus one */

static struct { char key[48], value[208]; int readings; } table[SLOTS];
static struct stat loaded;

static int slot_of(const char *key) {
    unsigned hash = 5381;
    for (const char *c = key; *c; c++) hash = hash * 33 + (unsigned char)*c;
    while (table[hash % SLOTS].key[0] && strcmp(table[hash % SLOTS].key, key)) hash++;
    return (int)(hash % SLOTS);
}

static void load(void) {
    const char *path = getenv("STANDIN_NVML");
    struct stat now;
    if (!path || stat(path, &now)) return;
    if (now.st_ino == loaded.st_ino && now.st_size == loaded.st_size &&
        now.st_mtim.tv_nsec == loaded.st_mtim.tv_nsec) return;
    FILE *file = fopen(path, "r");
    if (!file) return;
    if (loaded.st_ino) memset(table, 0, sizeof table);
    loaded = now;
    char key[48], value[208], line[256];
    while (fgets(line, sizeof line, file)) {
        value[0] = 0;
        if (sscanf(line, "%47[^=]=%207[^\n]", key, value) < 1) continue;
        int slot = slot_of(key);
        strcpy(table[slot].key, key);
        strcpy(table[slot].value, value);
    }
    fclose(file);
}

static int find(int gpu, const char *name, int link) {
    char keys[4][48];
    snprintf(keys[0], 48, "%d.%s.%d", gpu, name, link);
    snprintf(keys[1], 48, "%s.%d", name, link);
    snprintf(keys[2], 48, "%d.%s", gpu, name);
    snprintf(keys[3], 48, "%s", name);
    for (int i = link == NONE ? 2 : 0; i < 4; i++) {
        int slot = slot_of(keys[i]);
        if (table[slot].key[0]) return slot;
    }
    return NONE;
}

static int index_of(Device device) { return (int)(intptr_t)device - 1; }

static int get_text(Device device, const char *name, int link, char *out, unsigned size) {
    int slot = find(index_of(device), name, link);
    if (slot == NONE) return UNSUPPORTED;
    const char *value = table[slot].value, *later = strchr(value, '|');
    if (later && table[slot].readings++) value = later + 1;
    if (!strncmp(value, "!hang", 5)) for (;;) pause();
    if (!strncmp(value, "!crash", 6)) raise(SIGSEGV);
    if (value[0] == '!') return atoi(value + 1);
    snprintf(out, size, "%.*s", (int)strcspn(value, "|"), value);
    return OK;
}

static int get(Device device, const char *name, int link, u64 *out) {
    char text[208];
    int status = get_text(device, name, link, text, sizeof text);
    if (status == OK) *out = (u64)strtoll(text, NULL, 0);
    return status;
}

static u64 get_or(Device device, const char *name, u64 otherwise) {
    get(device, name, NONE, &otherwise);
    return otherwise;
}

static int get_uint(Device device, const char *name, int link, unsigned *out) {
    u64 value;
    int status = get(device, name, link, &value);
    if (status == OK) *out = (unsigned)value;
    return status;
}

static int append(const char *path, const char *line) {
    FILE *file = fopen(path, "a");
    if (!file) return NO_DRIVER;
    fprintf(file, "%s\n", line);
    return fclose(file);
}

static int set(Device device, const char *name, u64 value) {
    char line[96];
    snprintf(line, sizeof line, "%d.%s=%llu", index_of(device), name, value);
    int refusal = (int)get_or(device, "refuse_changes", OK);
    return refusal ? refusal : append(getenv("STANDIN_NVML"), line);
}

static int enter(Device device, const char *function) {
    char path[208];
    load();
    if (get_text(NULL, "calls", NONE, path, sizeof path) == OK) append(path, function);
    useconds_t delay = (useconds_t)get_or(device, "delay_ms", 0) * 1000;
    if (delay) usleep(delay);
    return device && get_or(device, "lost", 0) ? LOST : OK;
}

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define ENTER(device) TRY(enter(device, __func__))
#define UINT(name, key) \
    int nvmlDeviceGet##name(Device d, unsigned *out) { ENTER(d); return get_uint(d, key, NONE, out); }
#define INDEXED(name, key) \
    int nvmlDeviceGet##name(Device d, unsigned i, unsigned *out) { \
        ENTER(d); return get_uint(d, key, (int)i, out); }
#define TEXT(name, key) \
    int nvmlDeviceGet##name(Device d, char *out, unsigned size) { \
        ENTER(d); return get_text(d, key, NONE, out, size); }
#define PAIR(name, key) \
    int nvmlDeviceGet##name(Device d, unsigned *now, unsigned *pending) { \
        ENTER(d); TRY(get_uint(d, key, NONE, now)); *pending = *now; return OK; }
#define VERSIONED(pointer, number) \
    if ((pointer)->version != (sizeof *(pointer) | (number) << 24)) return BAD_VERSION

int nvmlInitWithFlags(unsigned flags) {
    u64 ignored = flags;
    ENTER(NULL);
    usleep((useconds_t)get_or(NULL, "init_ms", 0) * 1000);
    int status = get(NULL, "init", NONE, &ignored);
    return status == UNSUPPORTED ? NO_DRIVER : status;
}
int nvmlShutdown(void) { return enter(NULL, __func__); }
const char *nvmlErrorString(int code) { return code == LOST ? "GPU is lost" : "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(NULL);
    return get_text(NULL, "driver", NONE, out, size);
}
static int is_hidden(unsigned index) {
    char path[256];
    if (!getenv("STANDIN_DEV")) return 0;
    u64 minor = get_or((Device)(intptr_t)(index + 1), "minor", index);
    snprintf(path, sizeof path, "%s/nvidia%llu", getenv("STANDIN_DEV"), minor);
    return access(path, R_OK | W_OK) && errno == EPERM;
}
int nvmlDeviceGetCount_v2(unsigned *out) {
    ENTER(NULL);
    TRY(get_uint(NULL, "count", NONE, out));
    for (unsigned index = *out; index--;) *out -= (unsigned)is_hidden(index);
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    u64 ignored;
    ENTER(NULL);
    for (unsigned each = 0; each <= index; each++) index += (unsigned)is_hidden(each);
    if (index >= get_or(NULL, "count", 0)) return BAD_ARGUMENT;
    *out = (Device)(intptr_t)(index + 1);
    int status = get(*out, "handle", NONE, &ignored);
    return status == UNSUPPORTED ? OK : status;
}

TEXT(Name, "name") TEXT(UUID, "uuid") TEXT(Serial, "serial") TEXT(VbiosVersion, "vbios")
UINT(MinorNumber, "minor") UINT(PerformanceState, "pstate") UINT(PersistenceMode, "persistence")
UINT(CurrPcieLinkGeneration, "gen") UINT(MaxPcieLinkGeneration, "max_gen")
UINT(GpuMaxPcieLinkGeneration, "device_max_gen") UINT(PcieReplayCounter, "replays")
UINT(CurrPcieLinkWidth, "width") UINT(MaxPcieLinkWidth, "max_width")
UINT(VirtualizationMode, "virtualisation") UINT(C2cModeInfoV, "c2c")
UINT(PowerUsage, "power_mw") UINT(PowerManagementLimit, "limit_mw")
UINT(PowerManagementDefaultLimit, "default_limit_mw") UINT(ComputeMode, "compute_mode")
UINT(RetiredPagesPendingStatus, "retire_pending") UINT(MaxMigDeviceCount, "mig_places")
INDEXED(Temperature, "celsius") INDEXED(TemperatureThreshold, "threshold")
INDEXED(ClockInfo, "clock") INDEXED(MaxClockInfo, "max_clock")
INDEXED(NvLinkRemoteDeviceType, "remote_type")
PAIR(MigMode, "mig") PAIR(EccMode, "ecc")

int nvmlDeviceValidateInforom(Device d) { u64 ignored; ENTER(d); return get(d, "inforom", NONE, &ignored); }
int nvmlDeviceSetPowerManagementLimit(Device d, unsigned mw) { ENTER(d); return set(d, "limit_mw", mw); }
int nvmlDeviceSetGpuLockedClocks(Device d, unsigned low, unsigned high) {
    ENTER(d);
    return low > high ? BAD_ARGUMENT : set(d, "locked_mhz", high);
}
int nvmlDeviceResetGpuLockedClocks(Device d) { ENTER(d); return set(d, "locked_mhz", 0); }

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(Device d, Pci *out) {
    ENTER(d);
    return get_text(d, "bus", NONE, out->bus_id, sizeof out->bus_id);
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device d, unsigned link, Pci *out) {
    ENTER(d);
    return get_text(d, "remote", (int)link, out->bus_id, sizeof out->bus_id);
}
int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *out) {
    ENTER(d);
    if (link >= get_or(d, "links", 0)) return link ? BAD_ARGUMENT : UNSUPPORTED;
    TRY(get_uint(d, "link", (int)link, out));
    *out = *out == 1;
    return OK;
}
int nvmlDeviceGetP2PStatus(Device d, Device other, unsigned capability, unsigned *out) {
    unsigned back = 0;
    ENTER(d);
    if (capability > 4) return BAD_ARGUMENT;
    TRY(get_uint(d, "p2p", index_of(other), out));
    get_uint(other, "p2p", index_of(d), &back);
    if (back) *out = back;
    return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Device d, unsigned place, Device *out) {
    ENTER(d);
    *out = d;
    return place < get_or(d, "mig_instances", 0) ? OK : NOT_FOUND;
}
int nvmlDeviceGetCurrentClocksEventReasons(Device d, u64 *out) {
    ENTER(d);
    return get(d, "reasons", NONE, out);
}
int nvmlDeviceGetUtilizationRates(Device d, unsigned out[2]) {
    ENTER(d);
    out[1] = (unsigned)get_or(d, "memory_utilisation", 0);
    return get_uint(d, "utilisation", NONE, out);
}

typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
int nvmlDeviceGetMemoryInfo_v2(Device d, Memory *out) {
    ENTER(d);
    VERSIONED(out, 2);
    TRY(get(d, "total_mib", NONE, &out->total));
    out->total <<= 20;
    out->used = get_or(d, "used_mib", 0) << 20;
    out->free = out->total - out->used;
    return OK;
}
int nvmlDeviceGetBAR1MemoryInfo(Device d, u64 out[3]) {
    ENTER(d);
    TRY(get(d, "bar1_mib", NONE, out));
    out[0] <<= 20;
    return OK;
}
int nvmlDeviceGetTotalEccErrors(Device d, unsigned uncorrectable, unsigned aggregate, u64 *out) {
    static const char *keys[] = {"sbe", "dbe", "lifetime_sbe", "lifetime_dbe"};
    ENTER(d);
    return get(d, keys[2 * !!aggregate + !!uncorrectable], NONE, out);
}
int nvmlDeviceGetRemappedRows(Device d, unsigned *cor, unsigned *unc, unsigned *pending, unsigned *failed) {
    ENTER(d);
    TRY(get_uint(d, "remapped_cor", NONE, cor));
    TRY(get_uint(d, "remapped_unc", NONE, unc));
    TRY(get_uint(d, "remap_pending", NONE, pending));
    return get_uint(d, "remap_failed", NONE, failed);
}
int nvmlDeviceGetRetiredPages(Device d, unsigned cause, unsigned *count, u64 *pages) {
    ENTER(d);
    TRY(get_uint(d, cause ? "retired_dbe" : "retired_sbe", NONE, count));
    return *count && !pages ? TOO_SMALL : OK;
}

typedef struct { unsigned version; u64 counts[11]; unsigned exceeded; } Sram;
int nvmlDeviceGetSramEccErrorStatus(Device d, Sram *out) {
    ENTER(d);
    VERSIONED(out, 1);
    return get_uint(d, "sram_exceeded", NONE, &out->exceeded);
}
typedef struct { unsigned version, channel, tpc; } Repair;
int nvmlDeviceGetRepairStatus(Device d, Repair *out) {
    ENTER(d);
    VERSIONED(out, 1);
    return get_uint(d, "repair_pending", NONE, &out->tpc);
}
typedef struct { unsigned version, value; } Versioned;
int nvmlDeviceGetUnrepairableMemoryFlag_v1(Device d, Versioned *out) {
    ENTER(d);
    return get_uint(d, "unrepairable", NONE, &out->value);
}
int nvmlDeviceGetMarginTemperature(Device d, Versioned *out) {
    ENTER(d);
    VERSIONED(out, 1);
    return get_uint(d, "margin", NONE, &out->value);
}

typedef struct {
    unsigned version; unsigned char uuid[16]; unsigned status, clique;
    unsigned char state; unsigned mask; unsigned char summary;
} Fabric;
int nvmlDeviceGetGpuFabricInfoV(Device d, Fabric *out) {
    unsigned state, version = out->version >> 24;
    ENTER(d);
    if (version > get_or(d, "fabric_version", 3)) return BAD_VERSION;
    TRY(get_uint(d, "fabric_state", NONE, &state));
    out->state = (unsigned char)state;
    out->status = (unsigned)get_or(d, "fabric_status", OK);
    out->mask = (unsigned)get_or(d, "fabric_mask", 0);
    if (version == 3) out->summary = (unsigned char)get_or(d, "fabric_summary", 0);
    return OK;
}

/* processes=PID:MIB,PID:MIB */
typedef struct { unsigned pid; u64 used; unsigned instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, Process *out) {
    char list[208], *rest = list;
    unsigned found = 0;
    ENTER(d);
    TRY(get_text(d, "processes", NONE, list, sizeof list));
    for (char *item; (item = strsep(&rest, ",")) && *item; found++)
        if (found < *count && sscanf(item, "%u:%llu", &out[found].pid, &out[found].used) == 2)
            out[found].used <<= 20;
    int status = found > *count ? TOO_SMALL : OK;
    *count = found;
    return status;
}

typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
static const char *const FIELD_KEYS[300] = {
    [1] = "ecc", [3] = "sbe", [4] = "dbe", [5] = "lifetime_sbe", [6] = "lifetime_dbe",
    [29] = "retired_sbe", [30] = "retired_dbe", [31] = "retire_pending", [82] = "memory_celsius",
    [91] = "links", [94] = "replays", [138] = "nvlink_kib",
    [142] = "remapped_cor", [143] = "remapped_unc",
    [144] = "remap_pending", [145] = "remap_failed", [147] = "switch_links",
    [161] = "link_replays", [162] = "link_recoveries", [163] = "link_crc", [165] = "link",
    [215] = "link5_recoveries", [186] = "power_mw", [189] = "default_limit_mw", [190] = "limit_mw",
    [193] = "shutdown_margin", [194] = "slowdown_margin", [226] = "reset_status",
    [227] = "drain_and_reset_status", [230] = "recovery", [269] = "throttled_ns",
};
int nvmlDeviceGetFieldValues(Device d, int count, Field *fields) {
    ENTER(d);
    u64 batches = get_or(d, "batch", 1), links = get_or(d, "links", 0);
    for (Field *field = fields; field < fields + count; field++) {
        const char *key = batches && field->id < 300 ? FIELD_KEYS[field->id] : NULL;
        int per_link = (field->id >= 161 && field->id <= 165) || field->id == 215;
        field->type = field->id == 193 || field->id == 194 ? 4 : 3; /* signed, or unsigned */
        field->status = !key ? UNSUPPORTED
                        : per_link && field->scope >= links ? BAD_ARGUMENT
                        : (unsigned)get(d, key, per_link ? (int)field->scope : NONE, &field->value);
    }
    return OK;
}

/* process_utilisation=PID:PERCENT,PID:PERCENT */
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } Usage;
int nvmlDeviceGetProcessUtilization(Device d, Usage *out, unsigned *count, u64 since) {
    char list[208], *rest = list;
    unsigned found = 0;
    ENTER(d);
    TRY(get_text(d, "process_utilisation", NONE, list, sizeof list));
    for (char *item; (item = strsep(&rest, ",")) && *item; found++)
        if (out && found < *count && sscanf(item, "%u:%u", &out[found].pid, &out[found].sm) == 2)
            out[found].time = since + 1;
    int status = !found ? NOT_FOUND : found > *count ? TOO_SMALL : OK;
    *count = found;
    return status;
}
