//! The CLI with `MVM_HOST`. The caller has a home of its own, in which no daemon may start.

use std::fs;
use std::process::Command;
use std::sync::mpsc;

use crate::support::*;

/// Runs `test` on a host whose commands go to `address`.
fn as_caller(address: &str, test: impl FnOnce(&mut Host)) {
    let mut caller = Host::new();
    caller.set("MVM_HOST", address);
    test(&mut caller);
    assert!(!caller.path("home").exists(), "it has used its own home");
    caller.unset("MVM_HOST");
}

#[test]
fn a_remote_cli_needs_the_token_and_the_certificate_and_then_drives_vms() {
    needs_kvm!();
    let server = Host::new();
    for name in ["own", "other"] {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
             -out {name}.crt -keyout {name}.key"
        );
        run(Command::new("openssl").args(line.split_whitespace()).current_dir(server.path("")));
    }
    let served = Served::start(&server, "--tls-cert own.crt --tls-key own.key");
    as_caller(&format!("https://{}", served.address), |caller| {
        caller.set("MVM_TLS_CA", server.path("other.crt"));
        assert_has(&caller.fails("ps"), "certificate");
        caller.set("MVM_TLS_CA", server.path("own.crt"));
        assert_has(&caller.fails("ps"), "MVM_TOKEN");
        fs::write(caller.path("token"), format!("# ours\r\n{}\r\n", Served::TOKEN)).unwrap();
        caller.set("MVM_TOKEN_FILE", "token");

        caller.snapshot("s", TINY);
        caller.restore("s", "vm");
        assert_eq!(caller.ask("vm", "r"), "OK 2");
        assert_eq!(caller.ok("logs vm") + &caller.ok("health"), "OK 2\nok\n");
    });
    assert_eq!([server.names("ps"), server.names("snapshot list")], [["vm"], ["s"]]);
}

#[test]
fn a_remote_cli_sends_none_of_its_own_defaults_and_refuses_its_own_files() {
    let (sender, requests) = mpsc::channel();
    let address = serve(move |request| {
        sender.send(request.header("mvm-store").unwrap().to_owned()).unwrap();
        (200, r#"{"snapshots": [], "unreadable": []}"#.to_owned())
    });
    as_caller(&address.to_string(), |caller| {
        caller.set("AWS_SECRET_ACCESS_KEY", "secret");
        caller.ok("snapshot list");
        caller.ok("--store s3://bucket snapshot list");
        let sent: Vec<String> = requests.try_iter().collect();
        assert_eq!(sent, ["", "url=s3%3A%2F%2Fbucket&AWS_SECRET_ACCESS_KEY=secret"]);

        caller.set("AWS_PROFILE", "mine");
        assert_has(
            &caller.fails("--store s3://bucket snapshot list"),
            "AWS_PROFILE leads to a file",
        );
        for line in [
            "--store folder snapshot list",
            "--key file snapshot list",
            "snapshot copy s --to folder",
            "snapshot export s file",
            "snapshot import file s",
            "image import folder name",
            "run ./folder",
            "run --kernel relative",
            "key change file",
        ] {
            assert_has(&caller.fails(line), "the daemon at MVM_HOST cannot reach");
        }
        assert_has(&caller.fails("shutdown"), "only on its own machine");
        assert!(requests.try_recv().is_err());
    });
    as_caller(&format!("http://{}", free_address()), |caller| {
        assert_has(&caller.fails("ps"), "no daemon listens at 127.0.0.1");
    });
}
