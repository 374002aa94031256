//! Builds the [disk](mvm_wire::modules_disk) from which a guest loads kernel modules on demand.

use std::io;
use std::path::Path;

use mvm_wire::modules_disk::{self, Index};

use crate::guest::{self, BOOT_MODULES};
use crate::{Error, Kernel, cache};

const PAGE_SIZE: usize = 4096;
const ZSTD_LEVEL: i32 = 6;

/// The modules that containers, their runtimes and their networks use. A name that ends in `*`
/// stands for all that start with it. A kernel need not have them all.
#[rustfmt::skip]
const ON_DEMAND: &[&str] = &[
    // Network devices and tunnels
    "8021q", "br_netfilter", "bridge", "dummy", "geneve", "ifb", "ip_gre", "ipip", "ipvlan",
    "macvlan", "tun", "veth", "vxlan", "wireguard", "xfrm_user",
    // Packet filters and load balancing
    "ip6_tables", "ip6t_*", "ip6table_*", "ip_set*", "ip_tables", "ip_vs", "ip_vs_rr", "ip_vs_sh",
    "ip_vs_wrr", "ipt_*", "iptable_*", "nf_conntrack_netlink", "nf_log_syslog", "nf_tables",
    "nfnetlink_log", "nfnetlink_queue", "nft_*", "xt_*",
    // Traffic control
    "act_bpf", "act_gact", "act_mirred", "act_police", "cls_basic", "cls_bpf", "cls_cgroup",
    "cls_fw", "cls_matchall", "cls_u32", "sch_fq", "sch_fq_codel", "sch_htb", "sch_ingress",
    "sch_netem", "sch_prio", "sch_sfq", "sch_tbf", "tcp_bbr",
    // What `ss` asks for
    "af_packet_diag", "netlink_diag", "raw_diag", "tcp_diag", "udp_diag", "unix_diag",
    // Block devices and file systems
    "autofs4", "binfmt_misc", "fuse", "isofs", "loop", "nls_ascii", "nls_cp437", "nls_iso8859_1",
    "nls_utf8", "vfat",
];

/// Builds the modules disk for the kernel file `image`, in whole pages. For a kernel that lies in no
/// package, the disk lists no module. The result is kept in the folder `cache`.
pub fn modules_disk(image: &Path, cache: &Path) -> Result<Vec<u8>, Error> {
    let kernel = Kernel::at(image);
    let recipe = (modules_disk::VERSION, kernel.is_some(), ON_DEMAND, BOOT_MODULES);
    let path = guest::cache_path(cache, image, &format!("{recipe:?}"))?;
    if let Some(bytes) = cache::read(&path) {
        return Ok(bytes);
    }
    let mut modules = kernel.map_or(Ok(Vec::new()), |it| it.available_modules(ON_DEMAND))?;
    modules.retain(|module| !BOOT_MODULES.contains(&&*module.name));
    let bytes = lay_out(&modules).map_err(Error::reading(image))?;
    // If the cache cannot be written, the next boot is only slower.
    let _ = cache::write(&path, &bytes);
    Ok(bytes)
}

/// The bytes of a disk with these modules, which are in loading order.
fn lay_out(modules: &[crate::Module]) -> io::Result<Vec<u8>> {
    let (mut index, mut data) = (Index::default(), Vec::new());
    for module in modules {
        let packed = zstd::bulk::compress(&module.bytes, ZSTD_LEVEL)?;
        index.0.push(modules_disk::Module {
            name: module.name.clone(),
            aliases: module.aliases().map(str::to_owned).collect(),
            dependencies: module.dependencies().collect(),
            offset: data.len() as u64,
            packed_len: packed.len(),
            len: module.bytes.len(),
        });
        data.extend(packed);
    }
    let mut disk = [index.encode()?, data].concat();
    disk.resize(disk.len().next_multiple_of(PAGE_SIZE), 0);
    Ok(disk)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::distribution::tests::package;

    #[test]
    fn the_disk_has_the_listed_modules_and_is_made_again_if_it_is_damaged() {
        let veth = b"\0alias=rtnl-link-veth\0depends=lib-a\0";
        let root = package(&[
            ("boot/vmlinuz-6", b""),
            ("lib/modules/6/veth.ko", veth),
            ("lib/modules/6/lib-a.ko", b""),
            ("lib/modules/6/xt_mark.ko", b""),
            ("lib/modules/6/sound.ko", b""),
            ("vmlinux", b""),
        ]);
        let cache = root.path().join("cache");
        for _ in 0..2 {
            let disk = modules_disk(&root.path().join("boot/vmlinuz-6"), &cache).unwrap();
            let (index, start) = Index::read(io::Cursor::new(&disk)).unwrap();
            assert_eq!(
                Vec::from_iter(index.0.iter().map(|it| &it.name)),
                ["lib_a", "veth", "xt_mark"]
            );
            let [_, module] = index.load_order("rtnl-link-veth")[..] else { panic!("not two") };
            let packed =
                &disk[usize::try_from(start + module.offset).unwrap()..][..module.packed_len];
            assert_eq!(zstd::bulk::decompress(packed, module.len).unwrap(), veth);

            let path = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
            File::options().write(true).open(path).unwrap().write_all_at(b"damage", 9).unwrap();
        }
        // A cache that cannot be written does no harm.
        let disk =
            modules_disk(&root.path().join("vmlinux"), &root.path().join("vmlinux/x")).unwrap();
        assert_eq!(
            (disk.len(), Index::read(io::Cursor::new(&disk)).unwrap().0.0.len()),
            (PAGE_SIZE, 0)
        );
    }
}
