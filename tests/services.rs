//! Services, in front of the server in `fixtures/probe/web.c`.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::*;

const CHUNKED: &[&str] = &["Transfer-Encoding: chunked"];

/// Its store has a snapshot of the server for each version.
fn host_with(versions: &[&str]) -> Host {
    let host = Host::with_booted();
    host.clone_of("booted --name vm");
    host.ok(&format!("cp '{}' vm:/tmp/web", web()));
    host.sh("vm", "/tmp/web");
    for version in versions {
        host.sh("vm", &format!("echo {version} >/tmp/version"));
        host.ok(&format!("snapshot create vm {version}"));
    }
    host.ok("stop vm");
    host
}

fn create(host: &Host, flags: &str) -> SocketAddr {
    let patience = format!("{} --queue-timeout {}", Host::timeout_flags(), TIMEOUT.as_secs());
    let line =
        format!("service create web --snapshot v1 --port 8000 --listen 0 {patience} {flags}");
    host.ok(&line).trim().parse().unwrap()
}

fn service(host: &Host) -> Value {
    host.http("GET", "/v1/services/web", "").1
}

fn wait_for(host: &Host, field: &str, value: u64) {
    wait_until(&format!("{field} is {value}"), || service(host)[field] == value);
}

#[derive(Debug)]
struct Said {
    version: String,
    vm: String,
    count: u32,
}

#[track_caller]
fn say(connection: &mut Connection, text: &str) -> Said {
    let reply = connection.get(&format!("/say/{text}"));
    let [echo, version, vm, count] = reply.body.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{reply:?}")
    };
    assert_eq!((reply.status, echo), (200, text));
    Said { version: version.to_owned(), vm: vm.to_owned(), count: count.parse().unwrap() }
}

/// A request that has reached a VM, and keeps it busy.
fn hold(address: SocketAddr) -> Connection {
    let mut held = Connection::open(address);
    assert_eq!(held.begin("POST /echo", CHUNKED).send_chunk(b"first").reply().status, 200);
    assert_eq!(held.chunk().unwrap(), b"first");
    held
}

fn finish(mut held: Connection) {
    assert_eq!(held.send_chunk(b"last").chunk().unwrap(), b"last");
    assert_eq!(held.send_chunk(b"").chunk().unwrap(), b"");
}

fn check_host_and_forwarding_headers(host: &Host, address: SocketAddr) {
    for hosts in ["", "Host: a\r\nHost: b\r\n", "Host: a/b\r\n"] {
        let reply =
            Connection::open(address).send(format!("GET /head HTTP/1.1\r\n{hosts}\r\n")).reply();
        assert_eq!((reply.status, reply.header("mvm-error")), (400, Some("invalid")), "{hosts}");
    }
    let claims = [
        "Forwarded: host=claimed",
        "X-Forwarded-For: claimed",
        "X-Forwarded-Host: claimed",
        "X-Forwarded-Proto: claimed",
    ];
    let seen = || Connection::open(address).begin("GET /head", &claims).reply().body;
    let assert_none_passes = || {
        let head = seen();
        assert!(!head.contains("claimed"), "{head}");
        for own in ["For: 127.0.0.1", "Host: test", "Proto: http"] {
            assert_has(&head, &format!("X-Forwarded-{own}\r"));
        }
    };
    assert_none_passes();
    let updated = host.json("service update web --trust-proxy 10.0.0.0/8 --trust-proxy 127.0.0.1");
    assert_eq!(updated["trusted_proxies"], json!(["10.0.0.0/8", "127.0.0.1/32"]));
    let head = seen();
    claims.iter().for_each(|claim| assert_has(&head, claim));
    assert_has(&head, "X-Forwarded-For: claimed, 127.0.0.1\r");
    host.ok("service update web --trust-proxy none");
    assert_none_passes();
}

#[test]
fn streams_pass_and_each_failure_has_its_answer() {
    with_linux(|| {
        let host = host_with(&["v1"]);
        let address = create(&host, "--max-vms 1 --queue 1 --idle-timeout 1h");
        let open = || Connection::open(address);
        let head =
            open().begin("GET /head", &["Connection: hop", "Hop: 1", "Mine: 2"]).reply().body;
        assert!(
            head.contains("Mine: 2\r")
                && head.contains("X-Forwarded-For: 127.0.0.1\r")
                && !head.contains("Hop"),
            "{head}"
        );
        assert_eq!(open().get("/none").status, 404);
        check_host_and_forwarding_headers(&host, address);

        let (mut held, bytes) = (hold(address), noise("upload", 1 << 20));
        let mut echoed = Vec::new();
        for piece in bytes.chunks(64 << 10) {
            let expected = echoed.len() + piece.len();
            held.send_chunk(piece);
            while echoed.len() < expected {
                echoed.extend(held.chunk().unwrap());
            }
        }
        assert!(echoed == bytes);

        let mut impatient = open();
        impatient.begin("GET /say/gone", &[]);
        wait_for(&host, "waiting", 1);
        let full = open().get("/say/more");
        assert_eq!(full.error(), (503, "queue_full".to_owned()));
        assert_eq!(
            [full.header("retry-after"), full.header("mvm-error")],
            [Some("1"), Some("queue_full")]
        );
        drop(impatient);
        wait_for(&host, "waiting", 0);
        host.ok("service update web --queue-timeout 100ms");
        assert_eq!(open().get("/say/late").error(), (503, "queue_timeout".to_owned()));
        host.ok(&format!("service update web --queue-timeout {}", TIMEOUT.as_secs()));
        let mut socket = open();
        socket.begin("GET /upgrade", &["Connection: Upgrade", "Upgrade: websocket"]);
        wait_for(&host, "waiting", 1);
        finish(held);

        let switched = socket.reply();
        assert_eq!((switched.status, switched.header("upgrade")), (101, Some("websocket")));
        for line in ["one\n", "two\n"] {
            assert_eq!(socket.send(line).line().unwrap(), line);
        }
        assert_eq!(service(&host)["active"], 1);
        drop(socket);
        let first = say(&mut open(), "a");
        assert_eq!(first.count, 1, "a request that was refused has reached the VM");

        let mut drip = open();
        assert_eq!((drip.get("/drip").status, drip.chunk().unwrap()), (200, b"part\n".to_vec()));
        signal(host.inspect(&first.vm).number("pid"), SIGKILL);
        assert_eq!(drip.chunk(), None, "a body that was cut off looks whole");

        assert_eq!(open().get("/drop").error(), (502, "guest_failed".to_owned()));
        host.ok("service update web --response-timeout 200ms");
        assert_eq!(open().get("/hang").error(), (504, "guest_timeout".to_owned()));
        wait_for(&host, "vms", 0);
        // A VM that hangs is retired even if its client gives up first.
        host.ok("service update web --response-timeout 5s");
        let mut impatient = open();
        impatient.begin("GET /hang", &[]);
        wait_for(&host, "active", 1);
        drop(impatient);
        wait_for(&host, "vms", 0);

        host.configure("host_memory = 16");
        assert_eq!(open().get("/say/a").error(), (503, "host_busy".to_owned()));
        assert_has(&host.ok("service list"), "this host has no room");
    });
}

#[test]
fn a_service_that_cannot_work_is_refused() {
    needs_kvm!();
    let (host, taken) = (Host::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    host.snapshot("s", TINY);
    let in_use = format!("--listen {}", taken.local_addr().unwrap());
    for (flags, problem) in [
        ("--listen 0 --max-vms 0", "max_vms must lie between 1 and 1000"),
        ("--listen 0 --concurrency 0", "concurrency must lie"),
        ("--listen 0 --queue 10001", "queue must lie"),
        ("--listen 0 --pool 1001", "pool must lie"),
        ("--listen 0 --requests-per-vm 0", "at least 1"),
        (&in_use, "cannot listen on"),
    ] {
        assert_has(
            &host.fails(&format!("service create web --snapshot s --port 80 {flags}")),
            problem,
        );
    }
    assert_has(&host.fails("service update web --fresh"), "no service named web");
    host.exits(2, "service update web");
    assert!(host.names("service list").is_empty() && host.names("ps").is_empty());
}

mod long {
    use super::*;

    #[test]
    fn a_service_scales_from_zero_and_back_and_switches_under_load() {
        with_linux(|| {
            let host = host_with(&["v1", "v2"]);
            let address = create(&host, "--max-vms 3 --idle-timeout 2s");
            assert_eq!(host.names("ps"), [""; 0]);

            let barrier = &Barrier::new(200);
            let ask = |number: u32| {
                let mut connection = Connection::open(address);
                barrier.wait();
                say(&mut connection, &format!("n{number}"))
            };
            let answers: Vec<Said> = thread::scope(|scope| {
                let threads: Vec<_> =
                    (0..200).map(|number| scope.spawn(move || ask(number))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            let distinct: BTreeSet<_> = answers.iter().map(|said| (&said.vm, said.count)).collect();
            let vms: BTreeSet<_> = answers.iter().map(|said| &said.vm).collect();
            assert!(distinct.len() == 200 && vms.len() <= 3, "{answers:?}");
            wait_for(&host, "vms", 0);
            assert_eq!(host.names("ps"), [""; 0]);

            host.ok("service update web --max-vms 2 --concurrency 4 --idle-timeout 1h");
            let (is_switched, counts) =
                (AtomicBool::new(false), [const { AtomicUsize::new(0) }; 2]);
            let load = || {
                let mut connection = Connection::open(address);
                let began = Instant::now();
                while counts[1].load(SeqCst) < 20 {
                    assert!(began.elapsed() < 3 * TIMEOUT, "the switch never came");
                    let must_be_new = is_switched.load(SeqCst);
                    let is_new = say(&mut connection, "load").version == "v2";
                    assert!(is_new || !must_be_new);
                    counts[usize::from(is_new)].fetch_add(1, SeqCst);
                }
            };
            let held = hold(address);
            thread::scope(|scope| {
                (0..3).for_each(|_| drop(scope.spawn(load)));
                wait_until("the load is on", || counts[0].load(SeqCst) >= 20);
                let refused = host.output("service update web --snapshot booted");
                let switched = host.output("service update web --snapshot v2");
                is_switched.store(true, SeqCst);
                if !switched.status.success() {
                    counts[1].store(20, SeqCst);
                }
                assert_has(
                    &String::from_utf8_lossy(&refused.stderr),
                    "nothing listens on port 8000 in booted; take the snapshot after `mvm run -d --ready-port 8000`",
                );
                assert!(switched.status.success(), "{switched:?}");
            });
            finish(held);
            wait_until("only new VMs are left", || {
                host.json("ps")
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|vm| vm["snapshot"] == "v2" && vm["service"] == "web")
            });
            assert_eq!(host.json("service rm web"), json!([{"name": "web"}]));
            assert!(host.names("ps").is_empty() && TcpStream::connect(address).is_err());
        });
    }

    #[test]
    fn a_service_keeps_its_limits_drains_and_comes_back_after_a_restart() {
        with_linux(|| {
            let host = host_with(&["v1"]);
            let mut served =
                Served::start(&host, &format!("--drain-timeout {}", TIMEOUT.as_secs()));
            fs::write(host.path("metadata"), "for each").unwrap();
            let address = create(&host, "--fresh --pool 1 --warm /say/warm --metadata metadata");
            assert_has(
                &host.fails("pool create web --snapshot v1 --size 1"),
                "a service named web",
            );
            assert_has(&host.fails("pool take web"), "no pool named web");
            wait_for(&host, "pooled", 1);
            let mut client = Connection::open(address);
            let (warmed, next) = (say(&mut client, "a"), say(&mut client, "b"));
            assert!(warmed.count == 2 && warmed.vm != next.vm, "{warmed:?} {next:?}");
            assert!(served.metric(r#"mvm_service_starts_total{service="web",source="pool"}"#) >= 1);
            assert_eq!(
                served.metric(r#"mvm_service_requests_total{service="web",outcome="answered"}"#),
                2
            );

            host.ok("service update web --requests-per-vm none --pool 0");
            wait_for(&host, "vms", 0);
            let mut client = Connection::open(address);
            let (kept, held) = (say(&mut client, "a"), hold(address));
            let upgrade = ["Connection: upgrade", "Upgrade: mvm-stream"];
            let mut exec = served.begin(
                &format!("POST /v1/vms/{}/exec", kept.vm),
                &upgrade,
                r#"{"command": ["cat", "/run/mvm/metadata"]}"#,
            );
            let mut frame = [0; 13];
            assert_eq!(exec.reply().status, 101);
            exec.0.read_exact(&mut frame).unwrap();
            assert_eq!(&frame, b"\x01\x08\0\0\0for each");

            served.signal(Signal::SIGTERM);
            wait_until("it listens no more", || TcpStream::connect(address).is_err());
            assert_has(&host.fails("health"), "it is draining");
            finish(held);
            served.wait();

            let squatter = TcpListener::bind(address).unwrap();
            assert_eq!(host.names("ps"), [""; 0]);
            assert_has(service(&host).text("error"), "cannot listen");
            drop(squatter);
            wait_until("it listens again", || service(&host)["error"].is_null());
            let orphan = host.inspect(&say(&mut Connection::open(address), "a").vm).number("pid");
            signal(host.daemon_pid(), SIGKILL);
            assert!(host.names("ps").is_empty() && !is_alive(orphan));
        });
    }
}
