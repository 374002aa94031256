//! A real outage of MinIO, of several minutes.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use super::{answer, kill_handler_of_stalled_vm, restore_with_unsaved_writes};
use crate::support::*;

const HALF_OF_OUTAGE: Duration = Duration::from_secs(150);

/// A server that the test can end, unlike the one that all tests share. Dropping this kills it.
struct Minio(Child);

impl Minio {
    /// Its objects lie in `host`'s folder, so a second call finds them again.
    fn start(host: &Host, bucket: &Bucket) -> Self {
        let mut command = Command::new("minio");
        command.args(["server", "--quiet", "--address", &bucket.address.to_string()]);
        command.arg(host.path("minio")).env("HOME", host.path(""));
        command.envs([("MINIO_ROOT_USER", Bucket::KEY), ("MINIO_ROOT_PASSWORD", Bucket::SECRET)]);
        command
            .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|it| (it, "off")));
        let server = Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until("MinIO serves the bucket", || host.output("snapshot list").status.success());
        server
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn unsaved_writes_outlast_five_minutes_without_minio_in_which_the_handler_is_killed() {
    needs_kvm!();
    let bucket = Bucket { url: "s3://outage/store".to_owned(), address: free_address() };
    let host = Host::on(&bucket);
    // MinIO takes each folder of its drive for a bucket.
    std::fs::create_dir_all(host.path("minio/outage")).unwrap();
    let minio = Minio::start(&host, &bucket);
    host.snapshot("s", STANDARD);
    restore_with_unsaved_writes(&host);

    drop(minio);
    let verifying = host.spawn("console vm --send v --expect ^(OK|BAD) --timeout 15m");
    host.wait_for_state("vm", "stalled");
    sleep(HALF_OF_OUTAGE);
    kill_handler_of_stalled_vm(&host);
    sleep(HALF_OF_OUTAGE);
    assert_eq!(host.inspect("vm")["state"], "stalled");

    let _minio = Minio::start(&host, &bucket);
    assert_eq!(answer(verifying), "OK 3\n");
    host.ok("snapshot create vm child --stop");
    host.restore("child", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 4");
    host.ok("shutdown --discard");
}
