//! Redis and PostgreSQL on a volume, written to without a break while their VM is ended in each way.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use crate::lasting::{cut_power, host_port};
use crate::long::fixture;
use crate::support::*;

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
            bucket.curl(&["-T", file.to_str().unwrap()], key);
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
