//! Debian with Python and NumPy, from `mmdebstrap`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::Duration;

use super::fixture;
use super::registry::Registry;
use crate::support::*;

const APP: &str = "
import http.server, socketserver, numpy
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'%d\\n' % numpy.arange(1000).dot(numpy.arange(1000)))
socketserver.TCPServer(('', 8000), Handler).serve_forever()
";
const ANSWER: &str = "332833500\n";

/// Each transaction moves money and rewrites rows, so a torn one changes the sum.
const WRITER: &str = "
import os, random, sqlite3
db = sqlite3.connect('/bank.db')
db.execute('pragma cache_size = 10')
db.execute('create table accounts (id integer primary key, money, note)')
db.execute('create index by_note on accounts (note)')
db.executemany('insert into accounts values (?, 100, ?)', ((n, os.urandom(300)) for n in range(2000)))
db.commit()
open('/writing', 'w').close()
while not os.path.exists('/stop'):
    with db:
        for change in (-1, 1) * 5:
            db.execute('update accounts set money = money + ?, note = ? where id = ?', (change, os.urandom(300), random.randrange(2000)))
        db.execute('pragma user_version = %d' % (db.execute('pragma user_version').fetchone()[0] + 1))
os.rename('/stop', '/stopped')
";
const CHECKER: &str = "
import os, sqlite3, time
open('/stop', 'w').close()
while not os.path.exists('/stopped'): time.sleep(0.1)
os.sync()
with open('/proc/sys/vm/drop_caches', 'w') as caches: caches.write('1')
db = sqlite3.connect('/bank.db')
for query in ('pragma integrity_check', 'select sum(money) from accounts', 'pragma user_version'):
    print(db.execute(query).fetchone()[0])
";

/// A folder with the image as an OCI layout, in a registry's storage, and pulled from that into a
/// store. It is made outside the lab, so call this first.
fn prepared() -> &'static Path {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("python", |folder| {
            let host = Host::new();
            fs::create_dir_all(folder.join("app")).unwrap();
            fs::write(folder.join("app/app.py"), APP).unwrap();
            let registry = Registry::serve(&folder.join("registry"), &host);
            let script = r#"
                umoci init --layout python-app
                umoci new --image python-app:v1
                umoci raw add-layer --image python-app:v1 "$0"
                umoci insert --rootless --image python-app:v1 app /app
                umoci config --image python-app:v1 --config.workingdir /app --config.cmd python3 --config.cmd app.py
                skopeo copy -q --dest-tls-verify=false oci:python-app:v1 "docker://$1/python-app:v1""#;
            run(Command::new("sh")
                .args(["-ec", script])
                .arg(fixture("python.tar"))
                .arg(registry.1.to_string())
                .current_dir(folder));
            let store = folder.join("store");
            println!(
                "{}",
                host.ok(&format!(
                    "image pull {}/python-app:v1 --name python --store '{}'",
                    registry.1,
                    store.display()
                ))
            );
        })
    });
    Path::new(&*PATH)
}

/// Its store has the image `python`.
fn host() -> Host {
    let host = Host::for_images();
    run(Command::new("cp").arg("-r").arg(prepared().join("store")).arg(host.path("home/store")));
    host
}

fn curl(port: u64) -> String {
    run(Command::new("curl").args(["-sS", "--noproxy", "*", &format!("localhost:{port}")]))
}

fn boot(host: &Host, name: &str) -> u64 {
    let vm = host.json(&format!(
        "run python -d --name {name} --ready-port 8000 -p 0:8000 {}",
        Host::timeout_flags()
    ));
    assert_eq!(curl(vm["ports"][0].number("host")), ANSWER);
    vm.number("pid")
}

#[test]
fn the_five_commands_work_across_two_hosts_that_share_only_a_bucket() {
    prepared();
    in_lab(|| {
        let (bucket, patience) = (Bucket::new(), Host::timeout_flags());
        let [mut first, mut second] = [(); 2].map(|()| Host::for_images());
        for (name, value) in bucket.environment() {
            first.set(name, &value);
            second.set(name, &value);
        }
        symlink(prepared().join("python-app"), first.path("python-app")).unwrap();
        first.ok(&format!("run ./python-app --name app -d --ready-port 8000 {patience}"));
        let (fetched, stored) = (
            first.inspect("app").number("fetched_bytes"),
            first.json("store stats").number("stored_bytes"),
        );
        println!("starting Python and NumPy fetched {fetched} of the image's {stored} bytes");
        assert!(fetched * 4 < stored);
        println!("{}", first.ok("snapshot create app app-v1 --stop"));
        println!(
            "{}",
            second.ok(&format!("--json snapshot restore app-v1 --name a -p 8080:8000 {patience}"))
        );
        assert_eq!(curl(8080), ANSWER);
        assert_eq!(second.ok("exec a -- python3 -c 'print(1)'"), "1\n");
        second.ok("shutdown --discard");

        // The registry has the same image, which is in the bucket already.
        let registry = Registry::serve(&prepared().join("registry"), &first);
        let script = "import numpy; print(numpy.ones(3).sum())";
        assert_eq!(
            first.ok(&format!(
                "run {}/python-app:v1 {patience} -- python3 -c '{script}'",
                registry.1
            )),
            "3.0\n"
        );
        let images = first.json("image list");
        assert_eq!(images[0]["id"], images[1]["id"]);
    });
}

#[test]
fn a_second_boot_adds_little_and_ten_clones_cost_under_a_third_of_ten_boots() {
    prepared();
    with_linux(|| {
        let host = host();
        let mut pids = vec![boot(&host, "vm-1"), boot(&host, "vm-2")];
        let [first, second] = [1, 2]
            .map(|n| host.json(&format!("snapshot create vm-{n} s{n}")).number("stored_bytes"));
        println!("the first boot's snapshot stored {first} bytes, and the second's {second}");
        assert!(second * 100 < first * 40);

        // The handler's bases count in full, whether or not a VMM has their pages mapped.
        let cost = |pids: &[u64], vm: &str| {
            let handler = host.inspect(vm).number("handler_pid");
            pss(handler)
                + unmapped_bases(handler, pids)
                + pids.iter().map(|&pid| pss(pid)).sum::<u64>()
        };
        for n in 3..=10 {
            // Even idle guests would take much of the lab's one CPU.
            host.ok(&format!("pause vm-{}", n - 1));
            pids.push(boot(&host, &format!("vm-{n}")));
        }
        let booted = cost(&pids, "vm-1");
        host.ok("shutdown --discard");

        let clones = (1..=10).map(|n| {
            let vm = host.clone_of(&format!("s1 --name vm-{n} -p 0:8000"));
            assert_eq!(curl(vm["ports"][0].number("host")), ANSWER);
            vm.number("pid")
        });
        let cloned = cost(&Vec::from_iter(clones), "vm-1");
        println!("ten booted VMs cost {} MiB, and ten clones {} MiB", booted >> 20, cloned >> 20);
        assert!(cloned * 3 < booted);
    });
}

/// What the handler's bases hold beyond the share of them that the VMMs' PSS has.
fn unmapped_bases(handler: u64, vmms: &[u64]) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let descriptors =
        fs::read_dir(format!("/proc/{handler}/fd")).unwrap().flatten().map(|entry| entry.path());
    let bases = descriptors
        .filter(|path| path.read_link().is_ok_and(|to| to.to_string_lossy().contains("mvm-base")));
    let held: std::collections::HashMap<u64, u64> = bases
        .map(|path| path.metadata().unwrap())
        .map(|base| (base.ino(), base.blocks() * 512))
        .collect();
    held.values()
        .sum::<u64>()
        .saturating_sub(vmms.iter().map(|&pid| memory_figure(pid, "Pss_Shmem:")).sum())
}

#[test]
fn sqlite_is_sound_in_ten_snapshots_taken_while_it_writes() {
    prepared();
    with_linux(|| {
        let host = host();
        let mut command = host.command(&format!(
            "run python -d --name vm --memory 256 --ready-cmd 'test -e /writing' {} -- sh -c",
            Host::timeout_flags()
        ));
        run(command.args(["python3 -c \"$0\" && sleep 10000", WRITER]));
        for (number, delay) in noise("delays", 10).into_iter().enumerate() {
            sleep(Duration::from_millis(8) * delay.into());
            host.ok(&format!("snapshot create vm s{number}"));
        }
        let check = |vm: &str| {
            let report = run(host.command(&format!("exec {vm} python3 -c")).arg(CHECKER));
            let transactions =
                report.strip_prefix("ok\n200000\n").unwrap_or_else(|| panic!("{report}"));
            host.ok(&format!("stop {vm}"));
            transactions.trim().parse::<u32>().unwrap()
        };
        let last = check("vm");
        let counts = (0..10).map(|number| {
            host.clone_of(&format!("s{number} --name clone"));
            check("clone")
        });
        let counts = Vec::from_iter(counts);
        println!("the clones had made {counts:?} transactions, and their parent {last}");
        assert!(counts[0] < counts[9] && counts[0] < last);
    });
}
