//! The settings for a rollback, in which a clone takes the place of a VM.

use mvm_api::Instance;
use mvm_crypto::RecordKey;
use mvm_vmm::{Links, Uplink};

use super::instance::InstanceSettings;
use crate::error::{Error, Result};
use crate::network::{self, ports};
use crate::settings::HostSettings;
use crate::vm::{Readiness, State, VmView};

/// Returns the `old` VM's settings, with those that are `given` in their place. The clone also gets
/// the old VM's listeners, tap and metadata, which only its VMM has. The old VM's owner passes the time
/// to live on, since an update can change that until the last moment.
pub(super) async fn settings(
    old: &VmView,
    given: Instance,
    has_agent: bool,
    host: HostSettings,
    record_key: &RecordKey,
) -> Result<InstanceSettings> {
    network::check(&given)?;
    if old.readiness != Readiness::Ready {
        return Err(Error::Booting(old.name.clone()));
    }
    if let Some(volume) = old.record.source.volumes.iter().find(|it| !it.mount.read_only) {
        return Err(Error::RollbackOfVolume {
            vm: old.name.clone(),
            volume: volume.mount.name.clone(),
        });
    }
    let kept_links = || {
        Ok::<_, Error>(Links { metadata: old.dir.read_metadata(record_key)?, ..Links::default() })
    };
    let (links, listeners) = match async { old.vmm()?.call("reach", |vmm| vmm.links()).await }.await
    {
        Err(Error::VmEnded { .. } | Error::Asleep(_)) => match &old.state {
            State::Asleep(listeners) => (kept_links()?, listeners.to_vec()),
            _ => (kept_links()?, Vec::new()),
        },
        other => other?,
    };
    let own = &old.record.instance;
    let has_network = given.net.is_some() || given.tap.is_some() || !given.allow.is_empty();
    let mut labels = own.labels.clone();
    labels.0.extend(given.labels.0.clone());
    labels.check_for_vm().map_err(Error::Invalid)?;
    let instance = Instance {
        name: None,
        metadata_service: given.metadata_service || own.metadata_service,
        never_save: given.never_save || own.never_save,
        labels,
        ports: ports::merge(&own.ports, &given.ports),
        metadata_base64: given.metadata_base64.clone(),
        ttl_ms: given.ttl_ms,
        ready_timeout_ms: given.ready_timeout_ms.or(own.ready_timeout_ms),
        hook_timeout_ms: given.hook_timeout_ms.or(own.hook_timeout_ms),
        fault_timeout_ms: given.fault_timeout_ms.or(own.fault_timeout_ms),
        guest_snapshot: given.guest_snapshot.clone().or(own.guest_snapshot.clone()),
        guest_forks: given.guest_forks.or(own.guest_forks),
        sleep_after_ms: given.sleep_after_ms.or(own.sleep_after_ms),
        restart: given.restart.or(own.restart),
        deny: if has_network || !given.deny.is_empty() { &given.deny } else { &own.deny }.clone(),
        secrets: if has_network || !given.secrets.is_empty() {
            &given.secrets
        } else {
            &own.secrets
        }
        .clone(),
        ..if has_network { given } else { own.clone() }
    };
    let mut settings = InstanceSettings::new(instance, 1, has_agent, host)?;
    if settings.instance.metadata_base64.is_none() {
        settings.metadata = links.metadata;
    }
    settings.inherited_ports = ports::take_over(&settings.instance.ports, &listeners)?;
    if let Some(tap @ (Uplink::Tap(_) | Uplink::OffloadTap(_))) = links.uplink {
        settings.inherited_tap = (settings.instance.tap == own.tap).then_some(tap);
    }
    Ok(settings)
}
