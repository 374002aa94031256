//! The methods for the routes of a VM's lasting state: its sleep, its files and its volumes.

use hyper::Method;
use mvm_api::{self as api, Name};

use crate::routes::force_query;
use crate::{Client, Result};

/// Sleep, and VMs that have ended.
impl Client {
    /// Saves a VM, and frees its process and memory.
    pub async fn sleep_vm(&self, vm: &Name) -> Result<api::VmInfo> {
        self.call(Method::POST, &format!("/v1/vms/{vm}/sleep")).await
    }

    /// Lets a sleeping VM go on.
    pub async fn wake_vm(&self, vm: &Name) -> Result<api::Woken> {
        self.call(Method::POST, &format!("/v1/vms/{vm}/wake")).await
    }

    /// Sends a VM's command a signal, or ends it. The VM keeps its files.
    pub async fn kill_vm(&self, vm: &Name, request: &api::KillVm) -> Result<api::VmInfo> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/kill"), request).await
    }

    /// Boots a VM that has ended on its files, and waits until it is ready.
    pub async fn start_vm(&self, vm: &Name, request: &api::StartVm) -> Result<api::VmInfo> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/start"), request).await
    }

    /// Ends a VM's command in good order, and starts it again.
    pub async fn restart_vm(&self, vm: &Name, request: &api::RestartVm) -> Result<api::VmInfo> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/restart"), request).await
    }

    /// Removes a VM that has ended.
    pub async fn remove_vm(&self, vm: &Name, request: &api::RemoveVm) -> Result<api::Removed> {
        self.call_with_body(Method::POST, &format!("/v1/vms/{vm}/remove"), request).await
    }
}

/// Volumes.
impl Client {
    /// Lists the volumes.
    pub async fn list_volumes(&self) -> Result<api::VolumeList> {
        self.call(Method::GET, "/v1/volumes").await
    }

    /// Makes an empty volume.
    pub async fn create_volume(&self, request: &api::CreateVolume) -> Result<api::VolumeInfo> {
        self.call_with_body(Method::POST, "/v1/volumes", request).await
    }

    /// Describes a volume.
    pub async fn get_volume(&self, volume: &Name) -> Result<api::VolumeInfo> {
        self.call(Method::GET, &format!("/v1/volumes/{volume}")).await
    }

    /// Removes a volume that no VM writes to. With `force`, the caller's key need not open it.
    pub async fn remove_volume(&self, volume: &Name, force: bool) -> Result<api::Removed> {
        self.call(Method::DELETE, &format!("/v1/volumes/{volume}{}", force_query(force))).await
    }

    /// Takes a volume from a holder on a host that is gone.
    pub async fn unlock_volume(&self, volume: &Name) -> Result<api::VolumeInfo> {
        self.call(Method::POST, &format!("/v1/volumes/{volume}/unlock")).await
    }
}
