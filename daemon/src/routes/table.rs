//! Every route, with its operation's name and summary.

use super::openapi::Api;
use super::{
    HEALTH, daemon, guest, images, monitor, pools, services, snapshots, store, transfers, vms,
};

#[rustfmt::skip]
pub(super) fn all() -> Api {
    Api::default()
        .get(HEALTH, daemon::health, "getHealth", "Say whether this host can start VMs")
        .get("/metrics", daemon::metrics, "getMetrics", "Give the metrics, for Prometheus")
        .get("/v1/openapi.json", daemon::openapi, "getOpenApi", "Give this document")
        .get("/v1/service", daemon::info, "getServer", "Give the version and pid of `mvm serve`")
        .post("/v1/service/shutdown", daemon::shutdown, "shutDown", "End `mvm serve`, and its VMs unless they are kept")

        .get("/v1/vms", vms::list, "listVms", "List the VMs")
        .post("/v1/vms", vms::run, "runVm", "Boot a VM, and wait until it is ready")
        .get("/v1/vms/{name}", vms::inspect, "getVm", "Show a VM")
        .patch("/v1/vms/{name}", vms::update, "updateVm", "Change a VM's time to live, limits or balloon")
        .delete("/v1/vms/{name}", vms::stop, "stopVm", "End a VM, and free its name")
        .post("/v1/vms/{name}/pause", vms::pause, "pauseVm", "Stop a VM's vCPUs")
        .post("/v1/vms/{name}/resume", vms::resume, "resumeVm", "Let a paused VM go on")
        .get("/v1/vms/{name}/console", vms::log, "readConsole", "Read a VM's console log")
        .post("/v1/vms/{name}/console", vms::input, "writeConsole", "Type at a VM's console")
        .get("/v1/vms/{name}/logs", monitor::logs, "readLogs", "Read a VM's log as lines, with their times and streams")
        .post("/v1/vms/{name}/wait", vms::wait, "waitForVm", "Wait until a VM has ended")
        .post("/v1/vms/{name}/ask", vms::ask, "askVm", "Send a guest a request, and wait for its answer")
        .post("/v1/vms/{name}/fork", vms::fork, "forkVm", "Clone a running VM")
        .post("/v1/vms/{name}/exec", guest::exec, "execInVm", "Run a command in a VM")
        .post("/v1/vms/{name}/attach", guest::attach, "attachToVm", "Start the command of a VM made with `attach`")
        .post("/v1/vms/{name}/copy-in", guest::copy_in, "copyIntoVm", "Copy files into a VM")
        .post("/v1/vms/{name}/copy-out", guest::copy_out, "copyOutOfVm", "Copy files out of a VM")
        .post("/v1/vms/{name}/commit", images::commit, "commitVm", "Make an image of a VM's files")

        .get("/v1/stats", monitor::stats, "readStats", "Measure what the VMs use")
        .get("/v1/events", monitor::events, "readEvents", "Follow what happens on this host")

        .get("/v1/images", images::list, "listImages", "List the images")
        .post("/v1/images", images::import, "importImage", "Pull or import an image")
        .get("/v1/images/{name}", images::inspect, "getImage", "Show an image")
        .delete("/v1/images/{name}", images::remove, "removeImage", "Remove an image's name")

        .get("/v1/snapshots", snapshots::list, "listSnapshots", "List the snapshots")
        .post("/v1/snapshots", snapshots::create, "createSnapshot", "Snapshot a VM")
        .get("/v1/snapshots/{name}", snapshots::inspect, "getSnapshot", "Show a snapshot")
        .delete("/v1/snapshots/{name}", snapshots::remove, "removeSnapshot", "Remove a snapshot's name")
        .post("/v1/snapshots/{name}/restore", snapshots::restore, "restoreSnapshot", "Start clones of a snapshot")
        .post("/v1/snapshots/{name}/tag", snapshots::tag, "tagSnapshot", "Give a snapshot a second name")
        .post("/v1/snapshots/{name}/diff", snapshots::diff, "diffSnapshots", "Count the pages that differ")
        .post("/v1/snapshots/{name}/record", snapshots::record, "recordSnapshot", "Record a working set")
        .post("/v1/snapshots/{name}/pull", snapshots::pull, "pullSnapshot", "Warm this host's cache")
        .post("/v1/snapshots/{name}/copy", transfers::copy, "copySnapshot", "Copy a snapshot to another store")
        .post("/v1/snapshots/{name}/export", transfers::export, "exportSnapshot", "Write a snapshot to a file")
        .post("/v1/snapshots/{name}/import", transfers::import, "importSnapshot", "Store an exported snapshot")
        .post("/v1/snapshots/{name}/export-firecracker", transfers::export_firecracker, "exportFirecracker", "Write Firecracker's files back")
        .post("/v1/snapshots/{name}/import-firecracker", transfers::import_firecracker, "importFirecracker", "Store a snapshot of Firecracker's")

        .get("/v1/pools", pools::list, "listPools", "List the pools")
        .post("/v1/pools", pools::create, "createPool", "Keep VMs of a snapshot ready")
        .get("/v1/pools/{name}", pools::inspect, "getPool", "Show a pool")
        .patch("/v1/pools/{name}", pools::update, "updatePool", "Resize a pool, or move it to another snapshot")
        .delete("/v1/pools/{name}", pools::remove, "removePool", "Remove a pool")
        .post("/v1/pools/{name}/take", pools::take, "takeFromPool", "Take a VM and run it")

        .get("/v1/services", services::list, "listServices", "List the services")
        .post("/v1/services", services::create, "createService", "Put an HTTP proxy in front of a snapshot")
        .get("/v1/services/{name}", services::inspect, "getService", "Show a service")
        .patch("/v1/services/{name}", services::update, "updateService", "Change a service's snapshot or limits")
        .delete("/v1/services/{name}", services::remove, "removeService", "Drain a service, and remove it")

        .get("/v1/store", store::stats, "getStore", "Measure the store")
        .post("/v1/store/verify", store::verify, "verifyStore", "Check the store")
        .post("/v1/store/gc", store::collect, "collectStore", "Free what nothing uses")
        .post("/v1/store/prune", store::prune, "pruneSnapshots", "Remove snapshots by label, age and count")
        .post("/v1/store/rotate-salt", store::rotate_salt, "rotateSalt", "Give the store a new salt")
        .post("/v1/store/forget", store::forget, "forgetStore", "Accept another store, or a new one, at the store's URL")
        .post("/v1/store/change-key", store::change_key, "changeKey", "Move the caller's names to a new key")
        .get("/v1/caches", store::caches, "getCaches", "Show how each cache tier has done")
}
