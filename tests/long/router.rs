//! Two routers in front of three hosts, each of which has a network namespace of its own.

use super::machine::Machine;
use crate::router::{Router, check_after_a_kill, check_loads_and_a_drain, start_service};

#[test]
fn light_load_uses_one_host_heavy_load_spreads_and_only_a_killed_hosts_request_fails() {
    let front = Machine::new();
    front.run("ip link add br0 type bridge; ip address add 192.0.2.1/24 dev br0", &[]);
    front.run("ip link set br0 up", &[]);
    let mut hosts = [0, 1, 2].map(|id| {
        let (host, address) = (Machine::new(), format!("192.0.2.1{id}"));
        host.plug_into(&front, &address);
        host.install_tarball();
        start_service(&host, id, &format!("{address}:80"));
        // One name stands for all three.
        front.run(r#"echo "$1 hosts.test" >> /etc/hosts"#, &[&address]);
        host
    });
    front.install_tarball();
    front.join_network();
    let routers = ["hosts.test:80", "192.0.2.12:80,192.0.2.11:80,192.0.2.10:80"]
        .map(|sources| Router::start(&front, &format!("--route *={sources}")));
    let (second, held) = check_loads_and_a_drain(hosts.each_ref().map(|it| &**it), &routers);
    // With its link down first, nothing tells the routers that its connections have ended.
    hosts[second].run("ip link set eth0 down", &[]);
    hosts[second].kill();
    check_after_a_kill(&routers, second, held);
}
