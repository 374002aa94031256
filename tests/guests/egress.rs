//! Outbound rules by domain, and secrets that the host adds to a guest's requests.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc;

use super::neighbour::{enter_network, serve};
use crate::support::*;

/// The reason and the destination of each refusal so far.
fn refusals(host: &Host) -> BTreeSet<String> {
    let describe = |line: &str| {
        let details = &serde_json::from_str::<serde_json::Value>(line).unwrap()["attributes"];
        format!("{} {}", details.text("reason"), details.text("destination"))
    };
    host.ok("--json events --until 0s -f event=refuse").lines().map(describe).collect()
}

#[test]
fn a_guest_cannot_get_round_its_domains() {
    in_lab(|| {
        let host = Host::with_booted();
        let neighbour = enter_network(&host);
        let (report, served) = mpsc::channel();
        neighbour.enter(|| {
            for port in [80, 443] {
                let report = report.clone();
                serve(&format!("0.0.0.0:{port}"), move |mut socket| {
                    let head = BufReader::new(&socket).lines().map_while(Result::ok);
                    let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
                    report.send(head.get(1).cloned().unwrap_or_default()).unwrap();
                    socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
                });
            }
        });
        host.clone_of("booted --name vm --allow api.test --allow *.cdn.test --allow private.test");
        let answer = |script: &str| host.sh("vm", &format!("({script}) 2>&1 || true"));
        let get = |name: &str| answer(&format!("wget -qO- http://{name}"));
        assert_eq!([get("api.test"), get("A.b.cdn.test")], ["hello"; 2]);

        let attempts = [
            // A bare address, also under an allowed name.
            ("address 203.0.113.2:80", "wget -qO- --header 'Host: api.test' http://203.0.113.2"),
            ("address 203.0.113.2:1", "nc 203.0.113.2 1 </dev/null"),
            // A query for another name, to the VM's resolver and to two of the guest's own choice.
            ("dns cdn.test", "wget -qO- http://cdn.test"),
            ("dns evilapi.test", "wget -qO- http://evilapi.test"),
            ("address 203.0.113.2:53", "timeout 3 nslookup leak.test 203.0.113.2"),
            ("address 10.9.0.2:53", "timeout 3 nslookup leak.test 10.9.0.2"),
            // A false server name at an allowed name's address, in HTTP and in TLS.
            ("server_name other.test:80", "wget -qO- --header 'Host: other.test' http://api.test"),
            (
                "server_name other.test:443",
                "echo 192.0.0.5 other.test >>/etc/hosts; busybox wget -qO- https://other.test",
            ),
            ("server_name api.test:1", "wget -qO- http://api.test:1"),
            // An allowed name that resolves to a private address.
            ("resolved_address private.test:80", "wget -qO- http://private.test"),
        ];
        for (refusal, script) in attempts {
            let answer = answer(script);
            assert!(!answer.contains("hello"), "{script}: {answer}");
            let refusals = refusals(&host);
            assert!(refusals.contains(refusal), "{script}: {answer} {refusals:?}");
        }
        // The second request of a connection names another server.
        let request = r"GET / HTTP/1.1\r\nHost: %s.test\r\n\r\n";
        let answers = answer(&format!("printf '{request}' api second | nc api.test 80"));
        assert!(answers.contains("hello") && answers.contains("403 Forbidden"), "{answers}");

        host.ok("update vm --net out --allow none");
        assert_eq!(get("203.0.113.2"), "hello");
        for (flags, net) in [("--allow public:203.0.113.9", "restricted"), ("--net out", "out")] {
            host.ok(&format!("update vm {flags}"));
            assert_eq!(host.inspect("vm")["outbound"]["net"], net);
        }
        host.ok("update vm --allow new.test");
        assert_eq!(get("new.test"), "hello");
        assert_has(&get("api.test"), "bad address");
        host.ok("shutdown --keep-vms");
        host.ok("sleep vm");
        assert_eq!(get("new.test"), "hello");
        assert_has(&get("api.test"), "bad address");

        let hosts = Vec::from_iter(served.try_iter().map(|line| line.replace("Host: ", "")));
        assert_eq!(hosts.join(" "), "api.test A.b.cdn.test api.test 203.0.113.2 new.test new.test");
        let names = ["api.test", "a.b.cdn.test", "private.test", "new.test"].map(String::from);
        assert_eq!(BTreeSet::from_iter(neighbour.queries.try_iter()), names.into());
    });
}

mod long {
    use std::fs;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::long::sandbox_host;

    const SECRET: &str = "sk-5f1c0a7e93b24d68";
    /// It answers with the length of the request's `Authorization`, and prints the value.
    const SERVER: &str = "
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        value = self.headers.get('Authorization', '')
        print(self.headers['Host'], value, flush=True)
        body = b'%d' % len(value)
        self.wfile.write(b'HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%b' % (len(body), body))
server = http.server.HTTPServer(('', 443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('server.crt', 'server.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print('ready', flush=True)
server.serve_forever()
";

    #[test]
    fn a_secret_reaches_its_domain_alone_and_is_nowhere_else() {
        crate::long::sandbox_store();
        in_lab(|| {
            let mut host = sandbox_host();
            let neighbour = enter_network(&host);
            certify(&host, "server", "DNS:api.test,DNS:other.test");
            host.set("SSL_CERT_FILE", host.path("server.crt"));
            let mut python = Command::new("python3");
            python.args(["-c", SERVER]).current_dir(host.path("")).stdout(Stdio::piped());
            let mut server = neighbour.enter(|| python.spawn().unwrap());
            let mut seen =
                BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap);
            assert_eq!(seen.next().unwrap(), "ready");

            fs::write(host.path("headers"), format!("Authorization: {SECRET}\r\n")).unwrap();
            let rules = "--allow api.test --allow other.test --allow forged.test \
                --secret api.test=headers --secret forged.test=headers";
            let mut replies = host.run_image(&format!("sandbox --name vm {rules}")).to_string();
            let curl = |vm: &str, line: &str| host.sh(vm, &format!("curl -sS {line}"));
            // The guest trusts the host's certificate with no flag, and cannot choose the header's value.
            assert_eq!(
                curl("vm", "-H Authorization:mine https://api.test"),
                SECRET.len().to_string()
            );
            assert_eq!(seen.next().unwrap(), format!("api.test {SECRET}"));
            assert_eq!(curl("vm", "-k https://other.test"), "0");
            assert_eq!(seen.next().unwrap(), "other.test ");
            assert_has(
                &curl("vm", "-H Host:other.test https://api.test"),
                "may not reach other.test",
            );
            assert_has(&curl("vm", "-X TRACE https://api.test"), "may not reach");
            assert_has(&curl("vm", "https://forged.test"), "certificate not valid for name");

            // The search below must be able to find what a guest does hold.
            host.sh("vm", "echo known-$((6 * 7)) | tee /dev/shm/known >/known; sync");
            host.ok("snapshot create vm s");
            for map in ["memory", "disk1"] {
                export_map(&host, "s", map, &host.path(map));
                let pages = data_of(&host.path(map));
                let holds = |text: &str| regex::bytes::Regex::new(text).unwrap().is_match(&pages);
                assert!(holds("known-42") && !holds(SECRET), "{map}");
            }
            host.clone_of("s --name clone --allow api.test");
            assert_eq!(curl("clone", "-k https://api.test"), "0");
            assert_eq!(seen.next().unwrap(), "api.test ");

            host.ok("sleep vm");
            host.ok("shutdown --keep-vms");
            assert_eq!(curl("vm", "https://api.test"), SECRET.len().to_string());
            for line in ["inspect vm", "ps", "events --until 0s", "snapshot inspect s"] {
                replies += &host.ok(&format!("--json {line}"));
            }
            assert!(replies.contains("api.test") && !replies.contains(SECRET), "{replies}");
            for log in files(&host.path("home/run")) {
                if log.extension().is_some_and(|it| it == "log") {
                    let text = String::from_utf8_lossy(&fs::read(&log).unwrap()).into_owned();
                    assert!(!text.contains(SECRET), "{}", log.display());
                }
            }
            server.kill().and_then(|()| server.wait()).unwrap();
        });
    }
}
