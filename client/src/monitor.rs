//! The calls that filter VMs, and those whose reply is a stream of JSON values.

use std::marker::PhantomData;

use bytes::Bytes;
use hyper::Method;
use mvm_api::{self as api, Name, TimeRange};
use serde::de::DeserializeOwned;

use crate::{Client, Error, Reply, Result};

type Parameter = (&'static str, String);

/// A reply that has one `T` on each line. Dropping it closes its connection.
pub struct JsonLines<T> {
    reply: Reply,
    /// The start of a line that is not complete yet.
    partial: Vec<u8>,
    item: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> JsonLines<T> {
    /// Waits for one or more values, or returns `None` at the end. A cancelled call loses no data.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<T>>> {
        while let Some(chunk) = self.reply.chunk().await? {
            let end = chunk.iter().rposition(|&byte| byte == b'\n');
            let end = end.map(|end| self.partial.len() + end);
            self.partial.extend_from_slice(&chunk);
            if let Some(end) = end {
                let lines = self.partial.drain(..=end);
                let values = serde_json::Deserializer::from_slice(lines.as_slice()).into_iter();
                return values.collect::<Result<_, _>>().map(Some).map_err(Error::BadReply);
            }
        }
        if self.partial.is_empty() { Ok(None) } else { Err(Error::ConnectionLost) }
    }
}

/// Watching VMs.
impl Client {
    /// Lists the VMs that match the filters, each of which is `KEY=VALUE`.
    pub async fn list_matching_vms(&self, filters: &[String]) -> Result<Vec<api::VmInfo>> {
        self.call(Method::GET, &with_query("/v1/vms", filter_parameters(filters))).await
    }

    /// Opens a VM's log, as lines with their times and streams.
    pub async fn read_logs(
        &self,
        vm: &Name,
        request: &api::ReadLogs,
    ) -> Result<JsonLines<api::LogLine>> {
        let tail = request.tail.map(|count| ("tail", count.to_string()));
        let follow = [("follow", request.follow.to_string())];
        let query = time_parameters(request.times).chain(tail).chain(follow);
        self.open_lines(&with_query(&format!("/v1/vms/{vm}/logs"), query)).await
    }

    /// Measures `vms`, or all VMs if it is empty. The first reading comes after a second, and with
    /// `follow` another comes each second.
    pub async fn read_stats(
        &self,
        vms: &[Name],
        follow: bool,
    ) -> Result<JsonLines<Vec<api::VmStats>>> {
        let query = vms.iter().map(|vm| ("vm", vm.to_string()));
        self.open_lines(&with_query("/v1/stats", query.chain([("follow", follow.to_string())])))
            .await
    }

    /// Follows the events that match the filters. None is missed that happens after this returns.
    pub async fn read_events(
        &self,
        times: TimeRange,
        filters: &[String],
    ) -> Result<JsonLines<api::HostEvent>> {
        let query = time_parameters(times).chain(filter_parameters(filters));
        self.open_lines(&with_query("/v1/events", query)).await
    }

    async fn open_lines<T>(&self, path: &str) -> Result<JsonLines<T>> {
        let reply = self.send(Method::GET, path, Bytes::new()).await?;
        Ok(JsonLines { reply, partial: Vec::new(), item: PhantomData })
    }
}

fn filter_parameters(filters: &[String]) -> impl Iterator<Item = Parameter> {
    filters.iter().map(|filter| ("filter", filter.clone()))
}

fn time_parameters(TimeRange { since, until }: TimeRange) -> impl Iterator<Item = Parameter> {
    let times = [("since", since), ("until", until)].into_iter();
    times.filter_map(|(name, time)| Some((name, api::precise_timestamp(time?))))
}

fn with_query(path: &str, parameters: impl Iterator<Item = Parameter>) -> String {
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish() {
        query if query.is_empty() => path.to_owned(),
        query => format!("{path}?{query}"),
    }
}
