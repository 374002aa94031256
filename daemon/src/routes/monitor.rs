//! The routes that stream logs, statistics and events, as one JSON value on each line.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use mvm_api::{EVENT_STREAM, HostEvent, LogLine, VmStats};
use mvm_runtime::{EventFilter, Registry, StatsSampler, Vm, VmView};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::sleep;

use super::Use;
use super::extract::NamedVm;
use super::openapi::{Operation, Part};
use super::query::{Filters, LogSelection, StatsSelection, Times};
use crate::error::{Error, Result};
use crate::shutdown::ShutdownState;

const STATS_INTERVAL: Duration = Duration::from_secs(1);

/// A reply with one `T` on each line.
pub(super) struct JsonLines<T>(Body, PhantomData<T>);

impl<T: Serialize + Send + 'static> JsonLines<T> {
    /// If the daemon exits, the body is cut off with an error, so that it does not look complete.
    fn new(
        batches: impl Stream<Item = Result<Vec<T>>> + Send + 'static,
        shutdown: Arc<ShutdownState>,
    ) -> Self {
        let body = stream::unfold((batches.boxed(), shutdown), async |(mut batches, shutdown)| {
            let batch = tokio::select! {
                batch = batches.next() => batch?,
                () = shutdown.exiting() => Err(Error::shutting_down()),
            };
            let line = |item: &T| serde_json::to_string(item).ok().map(|line| line + "\n");
            let text = batch.map(|batch| batch.iter().filter_map(line).collect::<String>());
            Some((text, (batches, shutdown)))
        });
        Self(Body::from_stream(body), PhantomData)
    }
}

impl<T> IntoResponse for JsonLines<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, EVENT_STREAM)], self.0).into_response()
    }
}

impl<T: JsonSchema> Part for JsonLines<T> {
    fn describe(operation: &mut Operation) {
        let line = operation.schema::<T>();
        operation.response("200", "One value on each line", Some((EVENT_STREAM, line)));
    }
}

pub(super) async fn logs(
    State(shutdown): Use<ShutdownState>,
    NamedVm(vm): NamedVm,
    LogSelection(request): LogSelection,
) -> Result<JsonLines<LogLine>> {
    Ok(JsonLines::new(vm.log_lines(request).await?.err_into(), shutdown))
}

pub(super) async fn events(
    State(shutdown): Use<ShutdownState>,
    State(registry): Use<Registry>,
    Times(times): Times,
    Filters(filters): Filters,
) -> Result<JsonLines<HostEvent>> {
    let subscription = registry.events().subscribe(times, EventFilter::new(&filters)?);
    let events = stream::unfold(subscription, async |mut subscription| {
        Some((Ok(subscription.next().await?), subscription))
    });
    Ok(JsonLines::new(events, shutdown))
}

/// Each line is one reading of all the VMs.
pub(super) async fn stats(
    State(shutdown): Use<ShutdownState>,
    State(registry): Use<Registry>,
    StatsSelection { vms, follow }: StatsSelection,
) -> Result<JsonLines<Vec<VmStats>>> {
    vms.iter().try_for_each(|name| registry.get(name).map(drop))?;
    let views = move || -> Vec<VmView> {
        let is_wanted = |vm: &&Vm| vms.is_empty() || vms.contains(vm.name());
        registry.named().iter().filter(is_wanted).map(Vm::view).collect()
    };
    let mut sampler = StatsSampler::default();
    sampler.sample(&views()).await;
    let readings = stream::unfold((sampler, views), async |(mut sampler, views)| {
        sleep(STATS_INTERVAL).await;
        let reading = sampler.sample(&views()).await;
        Some((Ok(vec![reading]), (sampler, views)))
    });
    Ok(JsonLines::new(readings.take(if follow { usize::MAX } else { 1 }), shutdown))
}
