//! `mvm service`: manages HTTP proxies that start VMs of a snapshot on demand.

use std::process::ExitCode;

use anyhow::Result;
use mvm_api::{CreateService, ScalingChange, ServiceInfo, UpdateService};
use mvm_client::Client;

use super::instance::{fault_timeout_ms, read_metadata};
use super::{millis, remove_each};
use crate::args::{Scaling, Service};
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Service) -> Result<ExitCode> {
    match command {
        Service::Create(args) => {
            let request = CreateService {
                name: args.name,
                snapshot: args.snapshot,
                port: args.port,
                listen: args.listen,
                trusted_proxies: args.trusted_proxies,
                warm: args.warm,
                prefetch: args.prefetch.into(),
                net: args.outbound.net,
                allow: args.outbound.allow(),
                metadata_base64: args.guest.metadata.as_deref().map(read_metadata).transpose()?,
                ready_timeout_ms: args.guest.ready_timeout.map(millis),
                hook_timeout_ms: args.guest.hook_timeout.map(millis),
                fault_timeout_ms: fault_timeout_ms(args.guest.fault_timeout)?,
                sleep_after_ms: args.guest.sleep_after.map(millis),
                scaling: args.scaling.into(),
            };
            let service = client.create_service(&request).await?;
            out.show(&service, |service| service.listen.to_string())?;
        }
        Service::List => {
            let services = client.list_services().await?;
            let header = [
                "NAME", "LISTEN", "PORT", "SNAPSHOT", "ID", "VMS", "POOL", "ACTIVE", "WAITING",
                "NOTE",
            ];
            out.show(&services, |all| output::table_with_header(header, all.iter().map(row)))?;
        }
        Service::Update(args) => {
            let request = UpdateService {
                snapshot: args.snapshot,
                port: args.port,
                metadata_base64: args.metadata.as_deref().map(read_metadata).transpose()?,
                trusted_proxies: args
                    .trusted_proxies
                    .map(|ranges| ranges.into_iter().filter_map(|range| range.0).collect()),
                scaling: args.scaling.into(),
            };
            let service = client.update_service(&args.name, &request).await?;
            out.show(&service, |service| service.name.to_string())?;
        }
        Service::Rm { services } => {
            return remove_each(out, &services, async |name| client.remove_service(name).await)
                .await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl From<Scaling> for ScalingChange {
    fn from(flags: Scaling) -> Self {
        Self {
            pool: flags.pool,
            concurrency: flags.concurrency,
            max_vms: flags.max_vms,
            queue: flags.queue,
            idle_timeout_ms: flags.idle_timeout.map(millis),
            queue_timeout_ms: flags.queue_timeout.map(millis),
            response_timeout_ms: flags.response_timeout.map(millis),
            requests_per_vm: flags
                .requests_per_vm
                .map(|it| it.0)
                .or(flags.fresh.then_some(Some(1))),
            max_age_ms: flags.max_age.map(|it| it.0.map(millis)),
        }
    }
}

fn row(service: &ServiceInfo) -> [String; 10] {
    [
        service.name.to_string(),
        service.listen.to_string(),
        service.port.to_string(),
        service.snapshot.to_string(),
        format!("{:.12}", service.snapshot_id),
        format!("{}/{}", service.load.vms, service.scaling.max_vms),
        format!("{}/{}", service.pooled, service.scaling.pool),
        service.load.active.to_string(),
        service.load.waiting.to_string(),
        service.error.clone().unwrap_or_default(),
    ]
}
