//! The calls of the REST API that the benchmarks make, and the fields that they read.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::guest::{Kernel, Request};
use crate::http::Connection;
use crate::report::Phase;

/// A store, and what it takes to reach it. It may hold secrets, so it has no `Debug`.
#[derive(Default)]
pub struct Store {
    url: String,
    key: Option<String>,
    header: String,
}

impl Store {
    pub fn new(url: &str, environment: &[(String, String)]) -> Self {
        let mut header = form_urlencoded::Serializer::new(String::new());
        header.append_pair("url", url).extend_pairs(environment);
        Self { url: url.to_owned(), key: None, header: header.finish() }
    }

    pub fn local(folder: &Path) -> Result<Self> {
        Ok(Self::new(folder.to_str().context("TMPDIR is not UTF-8")?, &[]))
    }

    /// The same store, with the credentials for another that it is to be copied to.
    pub fn with(&self, environment: &[(String, String)]) -> Self {
        Self::new(&self.url, environment)
    }

    pub fn with_key(self, key: Option<&str>) -> Self {
        let mut header = form_urlencoded::Serializer::for_suffix(self.header, 0);
        let header = header.extend_pairs(key.map(|key| ("key", key))).finish();
        Self { url: self.url, key: key.map(str::to_owned), header }
    }

    /// The variables that lead a command to it.
    pub fn environment(&self) -> impl Iterator<Item = (String, String)> {
        form_urlencoded::parse(self.header.as_bytes()).into_owned().map(
            |(name, value)| match &*name {
                "url" => ("MVM_STORE".to_owned(), value),
                "key" => ("MVM_KEY".to_owned(), value),
                _ => (name, value),
            },
        )
    }

    pub(super) fn header(&self) -> &str {
        &self.header
    }
}

/// A VM that was restored, forked or taken.
#[derive(Deserialize)]
pub struct Started {
    pub name: String,
    pub pid: u32,
    pub restore_ms: f64,
    pub ready_ms: f64,
    #[serde(default)]
    pub phases: Vec<Phase>,
    pub from_pool: Option<bool>,
}

/// A VM with one published port.
#[derive(Deserialize)]
pub struct Published {
    pub name: String,
    pub pid: u32,
    pub ports: [Port; 1],
}

#[derive(Deserialize)]
pub struct Port {
    pub host: u16,
}

#[derive(Deserialize)]
pub struct Paging {
    pub handler_pid: Option<u32>,
    pub faults: Option<u64>,
    pub fetched_bytes: Option<u64>,
    pub store_requests: Option<u64>,
}

#[derive(Deserialize)]
pub struct Created {
    pub pause_ms: f64,
    pub stored_bytes: u64,
    #[serde(default)]
    pub phases: Vec<Phase>,
}

#[derive(Deserialize)]
pub struct Caches {
    pub shared: Tier,
}

#[derive(Deserialize)]
pub struct Tier {
    pub hits: u64,
    pub misses: u64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

#[derive(Deserialize)]
struct Refusal {
    error: Problem,
}

#[derive(Deserialize)]
struct Problem {
    code: String,
    message: String,
}

pub struct Client {
    connection: Connection,
    timeout_ms: u64,
}

impl Client {
    pub(super) fn new(connection: Connection, timeout: Duration) -> Self {
        Self { connection, timeout_ms: timeout.as_millis().try_into().unwrap_or(u64::MAX) }
    }

    pub fn version(&mut self) -> Result<String> {
        self.field("GET", &["service"], None, "version")
    }

    pub(super) fn shut_down(&mut self) -> Result<()> {
        self.order("POST", &["service", "shutdown"], Some(json!({})))
    }

    /// Returns the VM's name, once it is ready.
    pub fn boot(&mut self, kernel: &Kernel) -> Result<String> {
        let body = json!({
            "kernel": kernel.image.to_string_lossy(),
            "initrd": kernel.initrd.as_deref().map(Path::to_string_lossy),
            "cmdline": kernel.cmdline,
            "memory_bytes": kernel.memory_bytes,
            "cpus": 1,
            "ready_line": kernel.ready_line.as_str(),
            "ready_timeout_ms": self.timeout_ms,
        });
        self.field("POST", &["vms"], Some(body), "name")
    }

    /// Boots, restores or forks one VM, as `route` says.
    pub fn launch(&mut self, route: &[&str], mut order: Value) -> Result<Published> {
        order["ready_timeout_ms"] = self.timeout_ms.into();
        order["fault_timeout_ms"] = self.timeout_ms.into();
        let reply: Value = self.call("POST", route, Some(order))?;
        Published::deserialize(reply.get(0).unwrap_or(&reply)).context("cannot read a VM's ports")
    }

    pub fn import_image(&mut self, name: &str, folder: &Path) -> Result<()> {
        let body = json!({"name": name, "source": {"path": folder.to_string_lossy()}});
        self.order("POST", &["images"], Some(body))
    }

    pub fn ask(&mut self, vm: &str, request: &Request) -> Result<String> {
        let body = json!({"request": request, "timeout_ms": self.timeout_ms});
        self.field("POST", &["vms", vm, "ask"], Some(body), "output")
    }

    pub fn paging(&mut self, vm: &str) -> Result<Paging> {
        self.call("GET", &["vms", vm], None)
    }

    pub fn pause(&mut self, vm: &str) -> Result<()> {
        self.order("POST", &["vms", vm, "pause"], None)
    }

    pub fn stop(&mut self, vm: &str) -> Result<()> {
        self.order("DELETE", &["vms", vm], None)
    }

    pub fn fork(&mut self, vm: &str) -> Result<Started> {
        self.call("POST", &["vms", vm, "fork"], Some(json!({}))).map(|[child]: [_; 1]| child)
    }

    pub fn snapshot(&mut self, vm: &str, name: &str) -> Result<Created> {
        self.call("POST", &["snapshots"], Some(json!({"vm": vm, "name": name})))
    }

    pub fn replace_snapshot(&mut self, vm: &str, name: &str) -> Result<()> {
        self.order("POST", &["snapshots"], Some(json!({"vm": vm, "name": name, "force": true})))
    }

    pub fn list(&mut self) -> Result<()> {
        self.order("GET", &["snapshots"], None)
    }

    pub fn collect(&mut self) -> Result<()> {
        self.order("POST", &["store", "gc"], Some(json!({"grace_ms": 0})))
    }

    pub fn pull(&mut self, snapshot: &str) -> Result<()> {
        self.order("POST", &["snapshots", snapshot, "pull"], Some(json!({})))
    }

    pub fn caches(&mut self) -> Result<Caches> {
        self.call("GET", &["caches"], None)
    }

    pub fn record(&mut self, snapshot: &str, request: &Request) -> Result<()> {
        let body = json!({"request": request, "timeout_ms": self.timeout_ms});
        self.order("POST", &["snapshots", snapshot, "record"], Some(body))
    }

    pub fn restore(&mut self, snapshot: &str, prefetch: &str) -> Result<Started> {
        let body = json!({
            "prefetch": prefetch,
            "ready_timeout_ms": self.timeout_ms,
            "fault_timeout_ms": self.timeout_ms,
        });
        self.call("POST", &["snapshots", snapshot, "restore"], Some(body)).map(|[vm]: [_; 1]| vm)
    }

    /// Returns the copy's name, since `snapshot` may be an id. The credentials for both stores are
    /// this connection's.
    pub fn copy(&mut self, snapshot: &str, to: &Store) -> Result<String> {
        self.field(
            "POST",
            &["snapshots", snapshot, "copy"],
            Some(json!({"to": to.url, "to_key": to.key.as_deref().unwrap_or("none")})),
            "name",
        )
    }

    pub fn import_firecracker(&mut self, name: &str, state: &Path, memory: &Path) -> Result<()> {
        let body = json!({"state": state.to_string_lossy(), "memory": memory.to_string_lossy()});
        self.order("POST", &["snapshots", name, "import-firecracker"], Some(body))
    }

    pub fn has_snapshot(&mut self, snapshot: &str) -> Result<bool> {
        match self.attempt::<IgnoredAny>("GET", &["snapshots", snapshot], None)? {
            Ok(_) => Ok(true),
            Err(problem) if problem.code == "not_found" => Ok(false),
            Err(problem) => bail!(problem.message),
        }
    }

    pub fn remove_snapshot(&mut self, snapshot: &str) -> Result<()> {
        self.order("DELETE", &["snapshots", snapshot], None)
    }

    pub fn create_pool(
        &mut self,
        name: &str,
        snapshot: &str,
        size: usize,
        warm: Option<&Request>,
    ) -> Result<()> {
        let body = json!({
            "name": name,
            "snapshot": snapshot,
            "size": size,
            "warm": warm,
            "timeout_ms": self.timeout_ms,
            "wait": true,
        });
        self.order("POST", &["pools"], Some(body))
    }

    pub fn ready_in_pool(&mut self, pool: &str) -> Result<usize> {
        self.field("GET", &["pools", pool], None, "ready")
    }

    pub fn take(&mut self, pool: &str) -> Result<Started> {
        self.call("POST", &["pools", pool, "take"], Some(json!({})))
    }

    /// A call whose reply says nothing of interest.
    fn order(&mut self, method: &str, route: &[&str], body: Option<Value>) -> Result<()> {
        self.call(method, route, body).map(|IgnoredAny| ())
    }

    /// A call of whose reply one field is of interest.
    fn field<T: DeserializeOwned>(
        &mut self,
        method: &str,
        route: &[&str],
        body: Option<Value>,
        name: &str,
    ) -> Result<T> {
        let reply: Value = self.call(method, route, body)?;
        T::deserialize(&reply[name]).with_context(|| format!("cannot read `{name}` in a reply"))
    }

    fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        route: &[&str],
        body: Option<Value>,
    ) -> Result<T> {
        self.attempt(method, route, body)?.or_else(|problem| bail!(problem.message))
    }

    fn attempt<T: DeserializeOwned>(
        &mut self,
        method: &str,
        route: &[&str],
        body: Option<Value>,
    ) -> Result<Result<T, Problem>> {
        let path = path(route);
        let reply = self.connection.call(method, &path, body.as_ref()).and_then(|response| {
            if response.is_success() {
                response.json().map(Ok)
            } else {
                response.json().map(|Refusal { error }| Err(error))
            }
        });
        reply.with_context(|| format!("{method} {path}"))
    }
}

fn path(route: &[&str]) -> String {
    let escape = |part: &&str| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>();
    format!("/v1/{}", route.iter().map(escape).collect::<Vec<_>>().join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_part_of_a_route() {
        assert_eq!(path(&["snapshots", "app-1.2_b"]), "/v1/snapshots/app-1.2_b");
        assert_eq!(path(&["snapshots", "../a?\r\n", "copy"]), "/v1/snapshots/..%2Fa%3F%0D%0A/copy");
    }
}
