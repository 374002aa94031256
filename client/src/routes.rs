//! One method for each route of the API, named after the route's `operationId` in `openapi.json`.

use bytes::Bytes;
use hyper::{Method, StatusCode};
use mvm_api::{self as api, Name};

use crate::{Client, Reply, Result, Stream, Tunnel};

/// The daemon.
impl Client {
    /// Returns the API's OpenAPI document.
    pub async fn get_openapi(&self) -> Result<serde_json::Value> {
        self.call(Method::GET, "/v1/openapi.json").await
    }

    /// Returns the daemon's version and pid.
    pub async fn get_server(&self) -> Result<api::ServerInfo> {
        self.call(Method::GET, "/v1/service").await
    }

    /// Ends the daemon, and puts its VMs to sleep unless the request keeps or discards them.
    pub async fn shut_down(&self, request: &api::Shutdown) -> Result<api::ServerInfo> {
        self.call_with_body(Method::POST, "/v1/service/shutdown", request).await
    }

    /// Says whether the host can start VMs. An unhealthy host gives a `Health` too, not an error.
    pub async fn get_health(&self) -> Result<api::Health> {
        let reply = self.exchange(self.request(Method::GET, "/health", Bytes::new())?).await?;
        if reply.status() == StatusCode::SERVICE_UNAVAILABLE {
            reply.json().await
        } else {
            reply.check_status().await?.json().await
        }
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub async fn get_metrics(&self) -> Result<String> {
        let reply = self.send(Method::GET, "/metrics", Bytes::new()).await?;
        Ok(String::from_utf8_lossy(&reply.bytes().await?).into_owned())
    }
}

/// VMs.
impl Client {
    /// Lists the VMs.
    pub async fn list_vms(&self) -> Result<Vec<api::VmInfo>> {
        self.call(Method::GET, "/v1/vms").await
    }

    /// Boots a VM, and waits until it is ready.
    pub async fn run_vm(&self, request: &api::RunVm) -> Result<api::VmInfo> {
        self.call_with_body(Method::POST, "/v1/vms", request).await
    }

    /// Describes a VM.
    pub async fn get_vm(&self, vm: &Name) -> Result<api::VmInfo> {
        self.call(Method::GET, &format!("/v1/vms/{vm}")).await
    }

    /// Changes a VM's time to live, limits, balloon or outbound rules.
    pub async fn update_vm(&self, vm: &Name, request: &api::UpdateVm) -> Result<api::VmInfo> {
        self.call_with_body(Method::PATCH, &format!("/v1/vms/{vm}"), request).await
    }

    /// Ends a VM, and frees its name.
    pub async fn stop_vm(&self, vm: &Name) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/vms/{vm}")).await
    }

    /// Stops a VM's vCPUs.
    pub async fn pause_vm(&self, vm: &Name) -> Result<api::VmInfo> {
        self.call(Method::POST, &format!("/v1/vms/{vm}/pause")).await
    }

    /// Lets a paused VM run again.
    pub async fn resume_vm(&self, vm: &Name) -> Result<api::VmInfo> {
        self.call(Method::POST, &format!("/v1/vms/{vm}/resume")).await
    }

    /// Waits until a VM has ended.
    pub async fn wait_for_vm(&self, vm: &Name) -> Result<api::VmInfo> {
        self.call(Method::POST, &format!("/v1/vms/{vm}/wait")).await
    }

    /// Sends a guest a request, and waits for its answer.
    pub async fn ask_vm(&self, vm: &Name, request: &api::Ask) -> Result<api::Answer> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/ask"), request).await
    }

    /// Clones a running VM.
    pub async fn fork_vm(&self, vm: &Name, request: &api::ForkVm) -> Result<Vec<api::Restored>> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/fork"), request).await
    }

    /// Runs a command in a VM without input, and returns all its output.
    pub async fn exec_in_vm(&self, vm: &Name, request: &api::Exec) -> Result<api::ExecResult> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/exec"), request).await
    }

    /// Runs a command in a VM, and returns the stream of its input, output and signals.
    pub async fn exec_stream(&self, vm: &Name, request: &api::Exec) -> Result<Stream> {
        self.open_stream(&format!("/v1/vms/{vm}/exec"), request).await
    }

    /// Starts the command of a VM that was booted with `attach`, and returns its stream.
    pub async fn attach_to_vm(&self, vm: &Name, request: &api::Attach) -> Result<Stream> {
        self.open_stream(&format!("/v1/vms/{vm}/attach"), request).await
    }

    /// Connects to a TCP port of a VM that runs an image. If nothing listens there, the tunnel ends at once.
    pub async fn connect_to_vm(&self, vm: &Name, request: &api::ConnectToPort) -> Result<Tunnel> {
        self.open_tunnel(&format!("/v1/vms/{vm}/connect"), request).await
    }

    /// Opens a stream whose `Input` frames carry a tar archive for the VM to unpack.
    pub async fn copy_into_vm(&self, vm: &Name, request: &api::CopyFiles) -> Result<Stream> {
        self.open_stream(&format!("/v1/vms/{vm}/copy-in"), request).await
    }

    /// Opens a stream whose `Output` frames carry a tar archive of a VM's files.
    pub async fn copy_out_of_vm(&self, vm: &Name, request: &api::CopyFiles) -> Result<Stream> {
        self.open_stream(&format!("/v1/vms/{vm}/copy-out"), request).await
    }

    /// Makes an image of a VM's files. Reports progress.
    pub async fn commit_vm(
        &self,
        vm: &Name,
        request: &api::CommitImage,
    ) -> Result<api::ImageImported> {
        self.call_with_progress(&format!("/v1/vms/{vm}/commit"), request).await
    }

    /// Opens a VM's console log. With `follow`, the reply goes on until the VM ends.
    pub async fn read_console(&self, vm: &Name, query: &api::LogQuery) -> Result<Reply> {
        let path = format!("/v1/vms/{vm}/console?offset={}&follow={}", query.offset, query.follow);
        self.send(Method::GET, &path, Bytes::new()).await
    }

    /// Types `input` at a VM's console.
    pub async fn write_console(&self, vm: &Name, input: &[u8]) -> Result<api::InputSent> {
        let path = format!("/v1/vms/{vm}/console");
        self.send(Method::POST, &path, Bytes::copy_from_slice(input)).await?.json().await
    }
}

/// Images.
impl Client {
    /// Lists the images.
    pub async fn list_images(&self) -> Result<api::ImageList> {
        self.call(Method::GET, "/v1/images").await
    }

    /// Pulls an image from a registry, or imports it from a path. Reports progress.
    pub async fn import_image(&self, request: &api::ImportImage) -> Result<api::ImageImported> {
        self.call_with_progress("/v1/images", request).await
    }

    /// Describes an image.
    pub async fn get_image(&self, image: &Name) -> Result<api::ImageInfo> {
        self.call(Method::GET, &format!("/v1/images/{image}")).await
    }

    /// Gives an image a second name.
    pub async fn tag_image(&self, image: &Name, request: &api::TagImage) -> Result<api::ImageInfo> {
        self.call_with_body(Method::POST, &format!("/v1/images/{image}/tag"), request).await
    }

    /// Removes an image's name. With `force`, the caller's key need not open the image.
    pub async fn remove_image(&self, image: &Name, force: bool) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/images/{image}{}", force_query(force))).await
    }
}

/// Snapshots.
impl Client {
    /// Lists the snapshots.
    pub async fn list_snapshots(&self) -> Result<api::SnapshotList> {
        self.call(Method::GET, "/v1/snapshots").await
    }

    /// Takes a snapshot of a VM. Reports progress.
    pub async fn create_snapshot(
        &self,
        request: &api::CreateSnapshot,
    ) -> Result<api::SnapshotCreated> {
        self.call_with_progress("/v1/snapshots", request).await
    }

    /// Describes a snapshot.
    pub async fn get_snapshot(&self, snapshot: &Name) -> Result<api::SnapshotDetails> {
        self.call(Method::GET, &format!("/v1/snapshots/{snapshot}")).await
    }

    /// Removes a snapshot's name. With `force`, the caller's key need not open the snapshot.
    pub async fn remove_snapshot(&self, snapshot: &Name, force: bool) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/snapshots/{snapshot}{}", force_query(force))).await
    }

    /// Starts clones of a snapshot. Reports progress.
    pub async fn restore_snapshot(
        &self,
        snapshot: &Name,
        request: &api::RestoreSnapshot,
    ) -> Result<Vec<api::Restored>> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/restore"), request).await
    }

    /// Gives a snapshot a second name.
    pub async fn tag_snapshot(
        &self,
        snapshot: &Name,
        request: &api::TagSnapshot,
    ) -> Result<api::SnapshotTagged> {
        self.call_with_body(Method::POST, &format!("/v1/snapshots/{snapshot}/tag"), request).await
    }

    /// Counts the pages in which two snapshots differ.
    pub async fn diff_snapshots(
        &self,
        snapshot: &Name,
        request: &api::DiffSnapshots,
    ) -> Result<api::SnapshotDiff> {
        self.call_with_body(Method::POST, &format!("/v1/snapshots/{snapshot}/diff"), request).await
    }

    /// Records a snapshot's working set. Reports progress.
    pub async fn record_snapshot(
        &self,
        snapshot: &Name,
        request: &api::RecordSnapshot,
    ) -> Result<api::SnapshotRecorded> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/record"), request).await
    }

    /// Loads a snapshot into the host's cache. Reports progress.
    pub async fn pull_snapshot(
        &self,
        snapshot: &Name,
        request: &api::PullSnapshot,
    ) -> Result<api::SnapshotPulled> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/pull"), request).await
    }

    /// Copies a snapshot to another store. Reports progress.
    pub async fn copy_snapshot(
        &self,
        snapshot: &Name,
        request: &api::CopySnapshot,
    ) -> Result<api::SnapshotCopied> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/copy"), request).await
    }

    /// Writes a snapshot to a file on the daemon's host. Reports progress.
    pub async fn export_snapshot(
        &self,
        snapshot: &Name,
        request: &api::TransferFile,
    ) -> Result<api::SnapshotExported> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/export"), request).await
    }

    /// Stores an exported file under the name `snapshot`. Reports progress.
    pub async fn import_snapshot(
        &self,
        snapshot: &Name,
        request: &api::TransferFile,
    ) -> Result<api::SnapshotCopied> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/import"), request).await
    }

    /// Writes an imported Firecracker snapshot back to its two files. Reports progress.
    pub async fn export_firecracker(
        &self,
        snapshot: &Name,
        request: &api::TransferFirecracker,
    ) -> Result<api::SnapshotExported> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/export-firecracker"), request)
            .await
    }

    /// Stores a Firecracker snapshot under the name `snapshot`. Reports progress.
    pub async fn import_firecracker(
        &self,
        snapshot: &Name,
        request: &api::TransferFirecracker,
    ) -> Result<api::SnapshotCopied> {
        self.call_with_progress(&format!("/v1/snapshots/{snapshot}/import-firecracker"), request)
            .await
    }
}

/// Pools.
impl Client {
    /// Lists the pools.
    pub async fn list_pools(&self) -> Result<Vec<api::PoolInfo>> {
        self.call(Method::GET, "/v1/pools").await
    }

    /// Creates a pool, which keeps VMs of a snapshot ready.
    pub async fn create_pool(&self, request: &api::CreatePool) -> Result<api::PoolInfo> {
        self.call_with_body(Method::POST, "/v1/pools", request).await
    }

    /// Describes a pool.
    pub async fn get_pool(&self, pool: &Name) -> Result<api::PoolInfo> {
        self.call(Method::GET, &format!("/v1/pools/{pool}")).await
    }

    /// Resizes a pool, or moves it to another snapshot.
    pub async fn update_pool(
        &self,
        pool: &Name,
        request: &api::UpdatePool,
    ) -> Result<api::PoolInfo> {
        self.call_with_body(Method::PATCH, &format!("/v1/pools/{pool}"), request).await
    }

    /// Removes a pool.
    pub async fn remove_pool(&self, pool: &Name) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/pools/{pool}")).await
    }

    /// Takes a VM from a pool, and runs it.
    pub async fn take_from_pool(&self, pool: &Name, request: &api::TakeVm) -> Result<api::Taken> {
        self.call_with_body(Method::POST, &format!("/v1/pools/{pool}/take"), request).await
    }
}

/// Services.
impl Client {
    /// Lists the services.
    pub async fn list_services(&self) -> Result<Vec<api::ServiceInfo>> {
        self.call(Method::GET, "/v1/services").await
    }

    /// Creates a service, which is an HTTP proxy in front of a snapshot.
    pub async fn create_service(&self, request: &api::CreateService) -> Result<api::ServiceInfo> {
        self.call_with_body(Method::POST, "/v1/services", request).await
    }

    /// Describes a service.
    pub async fn get_service(&self, service: &Name) -> Result<api::ServiceInfo> {
        self.call(Method::GET, &format!("/v1/services/{service}")).await
    }

    /// Changes a service's snapshot or limits.
    pub async fn update_service(
        &self,
        service: &Name,
        request: &api::UpdateService,
    ) -> Result<api::ServiceInfo> {
        self.call_with_body(Method::PATCH, &format!("/v1/services/{service}"), request).await
    }

    /// Drains a service, and removes it.
    pub async fn remove_service(&self, service: &Name) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/services/{service}")).await
    }
}

/// The store.
impl Client {
    /// Measures the store.
    pub async fn get_store(&self) -> Result<api::StoreStats> {
        self.call(Method::GET, "/v1/store").await
    }

    /// Checks the store for damage. Reports progress.
    pub async fn verify_store(&self, request: &api::VerifyStore) -> Result<api::StoreVerified> {
        self.call_with_progress("/v1/store/verify", request).await
    }

    /// Frees the objects that nothing uses. Reports progress.
    pub async fn collect_store(&self, request: &api::CollectStore) -> Result<api::StoreCollected> {
        self.call_with_progress("/v1/store/gc", request).await
    }

    /// Removes snapshots by label, age and count.
    pub async fn prune_snapshots(
        &self,
        request: &api::PruneSnapshots,
    ) -> Result<api::SnapshotsPruned> {
        self.call_with_body(Method::POST, "/v1/store/prune", request).await
    }

    /// Gives the store a new salt.
    pub async fn rotate_salt(&self) -> Result<api::SaltRotated> {
        self.call(Method::POST, "/v1/store/rotate-salt").await
    }

    /// Makes the host accept another store, or a new one, at the store's URL.
    pub async fn forget_store(&self) -> Result<api::StoreForgotten> {
        self.call(Method::POST, "/v1/store/forget").await
    }

    /// Moves the caller's snapshots and images to a new key.
    pub async fn change_key(&self, request: &api::ChangeKey) -> Result<api::Rekeyed> {
        self.call_with_body(Method::POST, "/v1/store/change-key", request).await
    }

    /// Returns the hits, misses and times of each cache tier.
    pub async fn get_caches(&self) -> Result<api::CacheInfo> {
        self.call(Method::GET, "/v1/caches").await
    }
}

pub(crate) fn force_query(force: bool) -> &'static str {
    if force { "?force=true" } else { "" }
}
