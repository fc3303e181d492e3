/* The machine that the stand-in libnvidia-ml.so.1 describes. tests/support/standin_driver.py writes it to a file. */
#ifndef STANDIN_MACHINE_H
#define STANDIN_MACHINE_H

#define MAX_GPUS 16
#define MAX_LINKS 36
#define MAX_USERS 320
#define MAX_INSTANCES 7
#define MAX_XIDS 64

/* Each is a number, or NaN for what the GPU does not support. standin_driver.Gpu explains them. */
#define PROPERTIES(X)                                                                                       \
    X(bus) X(minor) X(cc_major) X(cc_minor) X(cores) X(memory_bytes) X(memory_used_bytes) X(busy_pct)       \
    X(memory_busy_pct) X(sm_active_pct) X(sm_occupancy_pct) X(tensor_pct) X(fp64_pct) X(fp32_pct)           \
    X(memory_bandwidth_pct) X(power_w) X(power_limit_w) X(energy_j) X(temperature_c) X(sm_clock_mhz)        \
    X(max_sm_clock_mhz) X(memory_clock_mhz) X(throttle_bits) X(fan_pct) X(encoder_pct) X(decoder_pct)       \
    X(pcie_tx_bytes_per_s) X(pcie_rx_bytes_per_s) X(pcie_generation) X(pcie_max_generation) X(pcie_width)   \
    X(pcie_max_width) X(pcie_replays) X(c2c_tx_bytes_per_s) X(c2c_rx_bytes_per_s) X(ecc_corrected)          \
    X(ecc_uncorrected) X(rows_remapped) X(remap_pending) X(remap_failed) X(gpm) X(mig) X(fabric_state)      \
    X(fabric_status) X(link_count) X(link_speed_mbps) X(link_version) X(payload_fields) X(raw_fields)       \
    X(port_fields) X(echo_total) X(total_only) X(counter_bits) X(error_counters) X(status) X(hangs)       \
    X(fabric_health) X(bandwidth_mode) X(other_error_field) X(recovery_action) X(memory_temperature_c)    \
    X(unrepairable_memory) X(sram_threshold_exceeded) X(tpc_repair_pending) X(inforom_status) X(p2p_status) \
    X(power_status) X(only_instances_answer)

typedef struct {
    double state, peer_type, peer_bus;
    double rate[2], raw_rate[2];   /* bytes a second: sent, received */
    double bytes[2], raw_bytes[2]; /* at the machine's epoch */
    double errors[4];              /* replay, recovery, CRC, other */
} Link;

typedef struct { double pid, memory_bytes, busy_pct, kind, instance; } User;
enum { COMPUTE, GRAPHICS, MPS };

typedef struct { double slices, sms, memory_bytes, used_bytes; } Instance;

typedef struct {
#define DECLARE(name) double name;
    PROPERTIES(DECLARE)
    char name[96], uuid[96];
    int links, users, instances, xids;
    Link link[MAX_LINKS];
    User user[MAX_USERS];
    Instance instance[MAX_INSTANCES];
    double xid[MAX_XIDS];
} Gpu;

typedef struct {
    double epoch_s, init_status, init_s, process_entry_bytes, xids_reach_every_set;
    char driver[96];
    int gpus;
    Gpu gpu[MAX_GPUS];
} Machine;

/* As the file says now. Machines are never freed, so a thread may keep the one that it got. */
const Machine *machine(void);
double now_s(void);

#endif
