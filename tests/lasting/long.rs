//! The slow tests: databases on volumes, an ended VM's files, a lost host, and many kills.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use super::{cut_power, get, host_port};
use crate::long::fixture;
use crate::support::*;

#[test]
fn hundreds_of_kills_of_the_daemon_leave_a_vm_running_or_asleep_and_whole() {
    needs_kvm!();
    super::crashes::kill_the_daemon_during_sleeps_and_wakes(lab_or(20, 400));
}

#[test]
fn an_ended_vm_can_be_copied_from_and_into_and_committed_after_its_image_is_collected() {
    with_linux(|| {
        let mut host = Host::for_images();
        host.ok("key generate key");
        host.set("MVM_KEY", host.path("key"));
        host.ok(&format!("image import '{}' busybox", busybox_image()));
        host.ok("volume create data --size 64M");
        host.run_image("busybox --name job -v data:/data -- sh -c 'cat /in /data/in; echo very-private >> /out; exit 3'");
        assert_eq!(host.ok("wait job"), "3\n");
        host.ok("image rm busybox");
        host.ok("shutdown");
        host.ok("store gc --grace 0");
        for file in files(&host.path("home/run"))
            .iter()
            .filter(|it| it.to_string_lossy().contains("overlay-"))
        {
            let found = Command::new("grep")
                .args(["-qa", "-m1", "very-private"])
                .stdin(data_of(file))
                .status();
            assert_eq!(found.unwrap().code(), Some(1));
        }

        host.ok("cp job:/out out");
        assert_eq!(fs::read_to_string(host.path("out")).unwrap(), "very-private\n");
        fs::write(host.path("in"), "copied in\n").unwrap();
        host.ok("cp in job:/data/in");
        host.ok("image commit job result");
        assert_eq!(host.inspect("job")["state"], "exited");
        host.ok("start job");
        assert_eq!(host.ok("wait job"), "3\n");
        assert_eq!(host.ok("logs job"), "copied in\n");
        let flags = Host::timeout_flags();
        let command = format!(
            "run --memory 256 {flags} result -v data:/v:ro -- sh -c 'cat /out /v/in; ! touch /v/x'"
        );
        assert_eq!(host.ok(&command), "very-private\ncopied in\n");
    });
}

/// The data of a sparse file, without its holes.
fn data_of(path: &std::path::Path) -> fs::File {
    use std::io::Seek;
    use std::os::unix::fs::FileExt;
    let (file, mut data) = (fs::File::open(path).unwrap(), tempfile::tempfile().unwrap());
    for range in mvm_files::data_ranges(&file).map(Result::unwrap) {
        let mut bytes = vec![0; (range.end - range.start).try_into().unwrap()];
        file.read_exact_at(&mut bytes, range.start).unwrap();
        data.write_all(&bytes).unwrap();
    }
    data.rewind().map(|()| data).unwrap()
}

#[test]
fn a_host_that_comes_back_after_an_unlock_saves_its_writes_under_another_name() {
    with_linux(|| {
        let (lost, mut other) = (Host::with_booted(), Host::for_images());
        other.set("MVM_STORE", lost.path("home/store"));
        lost.ok("volume create data --size 64M");
        lost.run_image("busybox --name vm -v data:/data");
        lost.sh("vm", "echo lost > /data/file; sync");
        fs::create_dir(lost.path("site")).unwrap();
        assert_has(
            &lost.fails(&format!(
                "run -d --memory 256 {} busybox -v ./site:/blob:ro",
                Host::timeout_flags()
            )),
            "/blob",
        );
        cut_power(&lost);

        assert_has(&other.fails("run -d busybox -v data:/data"), "in use by the VM vm on ");
        other.ok("volume unlock data");
        other.run_image("busybox --name vm -v data:/data");
        assert_eq!(other.sh("vm", "ls /data; echo other > /data/file"), "");
        other.ok("stop vm");

        lost.ok("ps");
        wait_until("its writes are saved", || other.names("volume list").len() == 2);
        let recovered =
            other.names("volume list").into_iter().find(|it| it.starts_with("data-recovered-"));
        other.run_image(&format!("busybox --name vm -v data:/a -v {}:/b", recovered.unwrap()));
        assert_eq!(other.sh("vm", "cat /a/file /b/file"), "other\nlost");
    });
}

#[test]
fn a_service_puts_an_idle_vm_to_sleep_and_wakes_it_for_the_next_request() {
    with_linux(|| {
        let host = Host::with_booted();
        let create = format!(
            "service create web --snapshot booted --port 80 --listen 0 {}",
            Host::timeout_flags()
        );
        assert_has(&host.fails(&format!("{create} --sleep-after 2m")), "longer than --sleep-after");
        let address =
            host.ok(&format!("{create} --sleep-after 2s --idle-timeout 1h --queue-timeout 4m"));
        let port = address.trim().rsplit(':').next().unwrap().parse().unwrap();
        assert_eq!(get(port, "/"), "hello\n");
        let vm = host.names("ps").remove(0);
        host.sh(&vm, "echo kept > /www/index.html");
        for _ in 0..2 {
            host.wait_for_state(&vm, "asleep");
            assert_eq!(get(port, "/"), "kept\n");
        }
        host.wait_for_state(&vm, "asleep");
        host.ok("service rm web");
        assert!(host.names("ps").is_empty());
    });
}

#[test]
fn the_released_collector_stops_rather_than_delete_a_volume() {
    let (host, mut old) = (Host::new(), Host::new());
    host.ok("volume create data");
    old.program = fixture("released/bin/mvm");
    let store = host.path("home/store");
    let refusal = old.fails(&format!("store gc --grace 0 --store '{}'", store.display()));
    assert_has(&refusal, "upgrade mvm");
    assert_eq!(host.json("store verify --deep").number("volumes"), 1);
    old.ok("shutdown");
    old.program = MVM.into();
}

/// A store with Debian as the image `debian`. Importing it would be slow in the lab, so call this
/// before entering that.
pub fn debian_store() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("lasting-debian", |store| {
            let root = fixture("debian.tar");
            Host::new().ok(&format!(
                "image import '{}' debian --store '{}'",
                root.display(),
                store.display()
            ));
        })
    });
    &PATH
}

/// A database server, and a client that speaks just enough of its protocol.
struct Database {
    /// The arguments of `mvm run` for it, with the volume `data`.
    arguments: &'static str,
    connect: fn(u16) -> Option<BufReader<TcpStream>>,
    /// Stores a number, and returns whether the server has acknowledged that.
    insert: fn(&mut BufReader<TcpStream>, u64) -> bool,
    /// How many distinct numbers from 1 to this one the server has.
    count_up_to: fn(&mut BufReader<TcpStream>, u64) -> u64,
}

fn open(port: u16) -> Option<BufReader<TcpStream>> {
    let stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    Some(BufReader::new(stream))
}

mod redis {
    use super::*;

    pub const DATABASE: Database = Database {
        arguments: "-v data:/var/lib/redis --user redis -p 0:6379 -- redis-server --dir /var/lib/redis --appendonly yes --appendfsync always",
        connect: |port| {
            let mut server = open(port)?;
            (call(&mut server, "PING")? == "+PONG").then_some(server)
        },
        insert: |server, n| {
            call(server, &format!("ZADD s {n} {n}")).is_some_and(|it| it.starts_with(':'))
        },
        count_up_to: |server, n| {
            call(server, &format!("ZCOUNT s 1 {n}")).unwrap()[1..].parse().unwrap()
        },
    };

    fn call(server: &mut BufReader<TcpStream>, command: &str) -> Option<String> {
        server.get_mut().write_all(format!("{command}\r\n").as_bytes()).ok()?;
        server.lines().next()?.ok()
    }
}

mod postgres {
    use std::io::Read;

    use super::*;

    pub const DATABASE: Database = Database {
        arguments: "-v data:/var/lib/postgresql --user postgres -p 0:5432 -- sh -c 'echo host all all all trust > /tmp/hba; exec /usr/lib/postgresql/15/bin/postgres -c config_file=/etc/postgresql/15/main/postgresql.conf -c hba_file=/tmp/hba -c ssl=off -c shared_buffers=16MB -c unix_socket_directories=/tmp -c external_pid_file='",
        connect: |port| {
            let mut server = open(port)?;
            send(&mut server, None, b"\0\x03\0\0user\0postgres\0\0")?;
            query(&mut server, "create table if not exists t (n bigint)").map(|_| server)
        },
        insert: |server, n| query(server, &format!("insert into t values ({n})")).is_some(),
        count_up_to: |server, n| {
            let row =
                query(server, &format!("select count(distinct n) from t where n <= {n}")).unwrap();
            // A row has the number of its columns and the length of the first before the value.
            str::from_utf8(&row[6..]).unwrap().parse().unwrap()
        },
    };

    fn query(server: &mut BufReader<TcpStream>, sql: &str) -> Option<Vec<u8>> {
        send(server, Some(b'Q'), format!("{sql}\0").as_bytes())
    }

    /// Sends a message, and reads until the server is ready again. Returns its last row, or `None`
    /// after any failure.
    fn send(server: &mut BufReader<TcpStream>, kind: Option<u8>, body: &[u8]) -> Option<Vec<u8>> {
        let len = u32::try_from(body.len() + 4).unwrap().to_be_bytes();
        server.get_mut().write_all(&[kind.as_slice(), &len, body].concat()).ok()?;
        let mut row = Vec::new();
        loop {
            let mut head = [0; 5];
            server.read_exact(&mut head).ok()?;
            let [kind, len @ ..] = head;
            let mut body = vec![0; u32::from_be_bytes(len) as usize - 4];
            server.read_exact(&mut body).ok()?;
            match kind {
                b'Z' => return Some(row),
                b'D' => row = body,
                b'E' => return None,
                _ => {}
            }
        }
    }
}

impl Database {
    fn wait_for(&self, port: u16) -> BufReader<TcpStream> {
        let mut server = None;
        wait_until("the database answers", || {
            server = (self.connect)(port);
            server.is_some()
        });
        server.unwrap()
    }

    /// Checks that the server has all `acknowledged` numbers. Then it inserts more without a break,
    /// and calls `interrupt` meanwhile.
    fn check_and_write(&self, port: u16, acknowledged: &AtomicU64, interrupt: impl FnOnce()) {
        let (mut server, before) = (self.wait_for(port), acknowledged.load(SeqCst));
        assert_eq!((self.count_up_to)(&mut server, before), before);
        thread::scope(|scope| {
            scope.spawn(move || {
                while (self.insert)(&mut server, acknowledged.load(SeqCst) + 1) {
                    acknowledged.fetch_add(1, SeqCst);
                }
            });
            wait_until("it has taken some writes", || acknowledged.load(SeqCst) >= before + 20);
            interrupt();
        });
        println!("{} writes are acknowledged", acknowledged.load(SeqCst));
    }

    fn keeps_every_acknowledged_write(&self) {
        let bucket = Bucket::new();
        let [first, second] = [(); 2].map(|()| {
            let mut host = Host::for_images();
            bucket.environment().into_iter().for_each(|(name, value)| host.set(name, value));
            host
        });
        // A directory store and a bucket have the same objects.
        for file in files(debian_store().as_ref()) {
            let key = file.strip_prefix(debian_store()).unwrap().to_str().unwrap();
            bucket.curl(
                &["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-T", file.to_str().unwrap()],
                key,
            );
        }
        first.ok("volume create data --size 1G");
        let run = format!("debian --name db {}", self.arguments);
        let (port, acknowledged) = (host_port(&first.run_image(&run)), AtomicU64::new(0));
        let step = |interrupt: &dyn Fn(), go_on: &str| {
            self.check_and_write(port, &acknowledged, interrupt);
            first.ok(go_on);
        };
        step(&|| drop(first.ok("kill db")), "start db");
        step(&|| signal(first.inspect("db").number("pid"), SIGKILL), "start db");
        // The next connection wakes it.
        step(&|| drop(first.ok("sleep db")), "ps");
        step(&|| drop(first.ok("shutdown")), "ps");
        step(&|| cut_power(&first), "start db");
        assert_has(&second.fails(&format!("run -d {run}")), "in use by the VM db on ");
        step(&|| drop(first.ok("kill db --graceful --signal INT --timeout 2m")), "rm db");

        let port = host_port(&second.run_image(&run));
        self.check_and_write(port, &acknowledged, || drop(second.ok("stop db")));
    }
}

#[test]
fn redis_keeps_every_acknowledged_write_through_each_kind_of_end_and_a_move() {
    debian_store();
    in_lab(|| redis::DATABASE.keeps_every_acknowledged_write());
}

#[test]
fn postgresql_keeps_every_acknowledged_write_through_each_kind_of_end_and_a_move() {
    debian_store();
    in_lab(|| postgres::DATABASE.keeps_every_acknowledged_write());
}
