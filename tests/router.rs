//! `mvm router`, in front of services whose guest is `fixtures/kernels/server`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use serde_json::json;

use crate::support::*;
use crate::unikernels::snapshot_server;

/// How many requests each host serves at once.
const CAPACITY: usize = 2;

pub struct Router {
    process: Child,
    pub address: SocketAddr,
    metrics: SocketAddr,
}

impl Router {
    pub fn start(host: &Host, flags: &str) -> Self {
        let (address, metrics) = (free_address(), free_address());
        let line = format!("router --listen {address} --metrics-listen {metrics} {flags}");
        let log = File::create(host.path(&format!("router-{}.log", address.port()))).unwrap();
        let mut process = host.command(&line).stderr(log).spawn().unwrap();
        wait_until("it listens", || {
            assert_eq!(process.try_wait().unwrap(), None);
            TcpStream::connect(metrics).is_ok()
        });
        assert_eq!(Connection::open(metrics).get("/health").status, 200);
        Self { process, address, metrics }
    }

    /// The sum of the series whose lines start with `mvm_router_` and `prefix`.
    fn metric(&self, prefix: &str) -> usize {
        let (text, prefix) =
            (Connection::open(self.metrics).get("/metrics").body, format!("mvm_router_{prefix}"));
        let lines = text.lines().filter(|line| line.starts_with(&prefix));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }

    fn get(&self) -> Reply {
        Connection::open(self.address).get("/")
    }

    /// A request that lacks the last byte of its body, and so keeps its VM busy.
    fn hold(&self) -> Connection {
        let mut held = Connection::open(self.address);
        held.begin("POST /", &["Content-Length: 2"]).send([1]);
        held
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Starts a service whose answers begin with `id`, and returns its address.
pub fn start_service(host: &Host, id: usize, listen: &str) -> String {
    snapshot_server(host, id);
    let flags = format!("--listen {listen} --max-vms {CAPACITY} --queue-timeout 240");
    host.ok(&format!("service create web --snapshot s --port 8080 {flags}")).trim().to_owned()
}

/// The id of the host that has answered.
#[track_caller]
fn host_of(reply: &Reply) -> usize {
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.body[..1].parse().unwrap()
}

fn load(host: &Host, field: &str) -> usize {
    host.http("GET", "/v1/services/web", "").1.number(field).try_into().unwrap()
}

/// The one host that answers under a light load.
#[track_caller]
fn only_host(routers: &[Router; 2]) -> usize {
    let ids = Vec::from_iter(routers.iter().cycle().take(40).map(|it| host_of(&it.get())));
    assert!(ids.iter().all(|&id| id == ids[0]), "{ids:?}");
    ids[0]
}

/// Checks light and heavy loads, and drains a host. Returns the host that is used then, and a request
/// that it has.
pub fn check_loads_and_a_drain(hosts: [&Host; 3], routers: &[Router; 2]) -> (usize, Connection) {
    let first = only_host(routers);
    // A guest cannot make a router take its answer for a refusal.
    assert_eq!(Connection::open(routers[0].address).get("/forge/1").status, 503);
    assert_eq!(routers[0].metric("pass_overs"), 0);
    assert_eq!(hosts.iter().filter(|host| load(host, "vms") > 0).count(), 1);

    let total = |field| hosts.iter().map(|host| load(host, field)).sum::<usize>();
    let mut held = Vec::new();
    for router in routers.iter().cycle().take(3 * CAPACITY + 1) {
        held.push(router.hold());
        let active = held.len().min(3 * CAPACITY);
        wait_until("a VM has it, or none has room", || {
            [total("active"), total("waiting")] == [active, held.len() - active]
        });
        let used = hosts.iter().filter(|host| load(host, "active") > 0).count();
        assert_eq!(used, held.len().div_ceil(CAPACITY).min(3));
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for mut request in held {
        // The sum shows that a request which was passed on has kept its body.
        let reply = request.send([2]).reply();
        assert!(reply.body.ends_with(" 3"), "{reply:?}");
        *counts.entry(host_of(&reply)).or_default() += 1;
    }
    assert!(counts.len() == 3 && counts.values().all(|&count| count >= CAPACITY), "{counts:?}");
    wait_until("the first host is used again", || {
        routers.iter().all(|it| host_of(&it.get()) == first)
    });

    let is_drained = AtomicBool::new(false);
    thread::scope(|scope| {
        for router in routers {
            scope.spawn(|| {
                let mut client = Connection::open(router.address);
                while !is_drained.load(Relaxed) {
                    let reply = client.begin("POST /", &["Content-Length: 1"]).send([5]).reply();
                    assert!(reply.body.ends_with(" 5"), "{reply:?}");
                }
            });
        }
        let outcome = hosts[first].output("shutdown");
        is_drained.store(true, Relaxed);
        assert!(outcome.status.success(), "{outcome:?}");
    });
    assert_eq!(routers.each_ref().map(|it| it.metric("host_up")), [2, 2]);
    let (second, held) = (only_host(routers), routers[0].hold());
    wait_until("it has the request", || load(hosts[second], "active") == 1);
    (second, held)
}

/// Checks that only the request which the `killed` host had fails.
pub fn check_after_a_kill(routers: &[Router; 2], killed: usize, mut held: Connection) {
    assert_eq!(held.reply().error(), (502, "host_failed".to_owned()));
    assert_ne!(only_host(routers), killed);
    let failures = r#"requests_total{route="*",outcome="host_failed"}"#;
    assert_eq!(routers.each_ref().map(|it| it.metric(failures)), [1, 0]);
}

#[test]
fn two_routers_agree_on_few_hosts_and_outlast_a_drain_and_a_kill() {
    needs_kvm!();
    let hosts = [(); 3].map(|()| Host::new());
    let mut addresses = [0, 1, 2].map(|id| start_service(&hosts[id], id, "0"));
    let routers = [(); 2].map(|()| {
        addresses.reverse();
        Router::start(&hosts[0], &format!("--route *={}", addresses.join(",")))
    });
    let (second, held) = check_loads_and_a_drain(hosts.each_ref(), &routers);
    let daemon = hosts[second].daemon_pid();
    signal(daemon, SIGKILL);
    wait_until("it is gone", || !is_alive(daemon));
    check_after_a_kill(&routers, second, held);
}

#[test]
fn it_speaks_tls_and_http2_and_finishes_its_requests_before_it_leaves() {
    needs_kvm!();
    let host = Host::new();
    let service = start_service(&host, 4, "0").replace("127.0.0.1", "localhost");
    certify(&host, "own", "IP:127.0.0.1");
    let secure = Router::start(
        &host,
        &format!("--route 127.0.0.1={service} --tls-cert own.crt --tls-key own.key"),
    );
    fs::write(host.path("body"), [1; 300_000]).unwrap();
    let curl = |flags: &str| {
        let mut command = Command::new("curl");
        command.args(["-sS", "--noproxy", "*", "--cacert", "own.crt", "-w", " %{http_version}"]);
        command.args(flags.split(' ')).arg(format!("https://{}/", secure.address));
        run(command.current_dir(host.path("")))
    };
    assert_eq!(curl("--http2 --data-binary @body"), "4 1 300000 2");
    assert_eq!(curl("--http1.1 --data-binary @body"), "4 2 300000 1.1");
    assert_has(&curl("--http2 -H Host:other"), "not_found");
    // Most of these wait for a VM, and their bodies must not hold the others up.
    fs::write(host.path("body"), vec![1; 2_000_000]).unwrap();
    let others = format!("https://{}/[1-5]", secure.address);
    let answers =
        curl(&format!("--http2 --parallel --no-progress-meter --data-binary @body {others}"));
    assert_eq!(answers.matches(" 2000000").count(), 6, "{answers}");

    let mut plain = Router::start(&host, &format!("--route *={service}"));
    let mut held = plain.hold();
    wait_until("the VM has it", || load(&host, "active") == 1);
    signal(plain.process.id().into(), Signal::SIGTERM);
    wait_until("it has stopped listening", || TcpStream::connect(plain.address).is_err());
    assert!(held.send([2]).reply().body.ends_with(" 3"));
    assert!(plain.process.wait().unwrap().success());
}

#[test]
fn a_request_that_a_host_has_read_is_never_sent_again() {
    let seen = Arc::new(AtomicUsize::new(0));
    let hosts = [(); 2].map(|()| {
        let seen = seen.clone();
        serve(move |request| {
            if request.header("mvm-router") != Some("probe") {
                seen.fetch_add(1, Relaxed);
                // The connection closes without a reply.
                std::panic::resume_unwind(Box::new(()));
            }
            (204, String::new())
        })
    });
    let host = Host::new();
    let router = Router::start(&host, &format!("--route *={},{}", hosts[0], hosts[1]));
    assert_eq!((router.get().error(), seen.load(Relaxed)), ((502, "host_failed".to_owned()), 1));
}

#[test]
fn it_follows_nomads_catalogue_and_keeps_its_hosts_while_nomad_fails() {
    let hosts = ["a", "b"].map(|name| {
        serve(
            move |it| {
                if it.header("host").is_some() { (200, name.into()) } else { (204, "".into()) }
            },
        )
    });
    let lookups = Arc::new(AtomicUsize::new(0));
    let (counted, mut host) = (lookups.clone(), Host::new());
    let nomad = serve(move |request| {
        assert_eq!(request.line(), "GET /v1/service/web?namespace=apps HTTP/1.1");
        assert_eq!(request.header("authorization"), Some("Bearer secret"));
        let instance =
            |at: SocketAddr| json!([{"Address": at.ip(), "Port": at.port()}]).to_string();
        hosts.get(counted.fetch_add(1, Relaxed)).map_or((500, "".into()), |&at| (200, instance(at)))
    });
    host.set("NOMAD_ADDR", format!("http://{nomad}"));
    host.set("NOMAD_NAMESPACE", "apps");
    host.set("NOMAD_TOKEN", "secret");
    let router = Router::start(&host, "--route *=nomad://web");
    let log = || fs::read_to_string(host.path(&format!("router-{}.log", router.address.port())));
    wait_until("a lookup has failed", || log().unwrap().contains("cannot ask Nomad"));
    assert_eq!((&*router.get().body, router.metric("host_up")), ("b", 1));
}

#[test]
fn bad_flags_and_a_route_without_hosts_are_refused() {
    let (host, taken) = (Host::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    assert_has(&host.exits(2, "router --listen 0 --route a=b"), "HOST:PORT");
    assert_has(&host.fails("router --listen 0 --route a=b:1 --route A=b:2"), "given twice");
    let line = format!("router --route a=b:1 --listen {}", taken.local_addr().unwrap());
    assert_has(&host.fails(&line), "cannot listen on");
    let router = Router::start(&host, "--route *=127.0.0.1:1");
    assert_eq!(router.get().error(), (503, "host_busy".to_owned()));
}
