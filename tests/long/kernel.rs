use super::fixture;
use crate::support::*;

#[test]
fn the_minimal_kernel_runs_an_image_and_its_clones() {
    with_linux(|| {
        let (host, kernel) = (Host::for_images(), fixture("vmlinux"));
        host.run_image(&format!(
            "'{}' --name vm --cpus 2 --ready-port 80 --kernel '{}'",
            busybox_image(),
            kernel.display()
        ));
        host.sh("vm", "test ! -e /proc/modules; echo kept > /www/index.html; sync");
        println!("{}", host.ok("snapshot create vm s --stop"));
        host.clone_of("s --name clone --net out");
        let script = "echo 3 > /proc/sys/vm/drop_caches; hostname; wget -qO- localhost; dmesg | grep -c 'machine fork'; \
                      ip route | grep -c default; unshare -Urmpfni id -u";
        assert_eq!(host.sh("clone", script), "clone\nkept\n1\n1\n0");
        assert_has(&host.ok("exec -t clone tty"), "/dev/pts/0");
    });
}
