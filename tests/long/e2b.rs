//! The gateway, driven by E2B's published packages for Python and JavaScript.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{fixture, sandbox_host, sandbox_store};
use crate::guests::neighbour::{enter_network, serve};
use crate::support::*;

const KEYS: [&str; 2] =
    ["e2b_00112233445566778899aabbccddeeff", "e2b_ffeeddccbbaa99887766554433221100"];
const URL: &str = "http://127.0.0.1:3000";

/// It is given to Node.js as text, which then finds the packages in its working folder.
const JAVASCRIPT: &str = include_str!("../../fixtures/e2b/drive.mjs");

/// It gets SIGKILL when this is dropped.
struct Gateway(Child);

impl Gateway {
    fn start(host: &Host, flags: &str) -> Self {
        fs::write(host.path("keys"), KEYS.join("\n")).unwrap();
        let mut command = host.command(&format!(
            "e2b --listen 3000 --token-file keys --memory 256 --pool 1 \
             --ready-timeout {} {flags}",
            TIMEOUT.as_secs()
        ));
        let gateway = Self(command.stderr(Stdio::inherit()).spawn().unwrap());
        let patience = ["--retry", "10", "--retry-connrefused"];
        run(Command::new("curl")
            .args(["-fsS", "--noproxy", "*"])
            .args(patience)
            .arg(format!("{URL}/health")));
        gateway
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn client(program: &str) -> Command {
    let mut command = Command::new(fixture(program));
    command.env_clear().envs(["E2B_API_KEY", "OTHER_KEY"].into_iter().zip(KEYS));
    command.envs(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, URL)));
    command
}

fn python(checks: &str) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/e2b/drive.py");
    let ended = client("e2b/venv/bin/python").arg(script).args(checks.split(' ')).status();
    assert!(ended.unwrap().success());
}

#[test]
fn the_python_sdk_works_and_a_killed_gateway_loses_no_sandbox() {
    sandbox_store();
    in_lab(|| {
        let host = sandbox_host();
        enter_network(&host).enter(|| {
            serve("0.0.0.0:80", |mut socket| {
                BufReader::new(&socket).lines().map_while(Result::ok).find(String::is_empty);
                socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            })
        });
        let gateway = Gateway::start(&host, "--template base=sandbox");
        python("commands files lifecycle access ports network asynchronous volumes before_restart");
        drop(gateway);
        let records = files(&host.path("home/e2b/sandboxes"));
        assert_eq!(records.len(), 2);
        for record in records {
            let text = fs::read_to_string(record).unwrap();
            assert!(!text.contains("token") && !text.contains("kept-secret"), "{text}");
        }
        host.ok("shutdown --keep-vms");
        let _gateway = Gateway::start(&host, "--template base=sandbox");
        python("after_restart");
    });
}

#[test]
fn the_javascript_sdk_and_the_code_interpreter_work() {
    sandbox_store();
    in_lab(|| {
        let host = sandbox_host();
        // A build of the example's Dockerfile would take the lab a quarter of an hour.
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/code-interpreter");
        host.run_image(&format!(
            "sandbox --name vm -v '{}:/opt/app:ro' -w /home/user --ready-port 49999 -- python3 /opt/app/server.py",
            example.display()
        ));
        host.ok("snapshot create vm interpreter --stop");
        let templates = "--template base=interpreter --template code-interpreter-v1=interpreter";
        let _gateway = Gateway::start(&host, templates);
        let script = ["--input-type=module", "--eval", JAVASCRIPT];
        run(client("e2b/node/bin/node").args(script).current_dir(fixture("e2b")));
        python("interpreter");
    });
}

/// This runs on the host, since the lab would take minutes to import these packages.
#[test]
fn the_code_interpreter_gives_plots_and_tables() {
    let (root, home) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), Host::new());
    let scripts = ["fixtures/e2b/results.py", "examples/code-interpreter/worker.py"];
    run(client("e2b/venv/bin/python").args(scripts).env("HOME", home.path("")).current_dir(root));
}

#[test]
fn the_python_sdk_builds_a_template() {
    sandbox_store();
    in_lab(|| {
        let host = sandbox_host();
        let flags = format!("--template 'base={}'", busybox_image());
        let gateway = Gateway::start(&host, &flags);
        python("templates");
        let names = || ["ps -a", "image list", "snapshot list"].map(|line| host.names(line));
        let before = names();

        // The gateway is killed once this build has stored its image, and waits for its guest.
        python("endless_build");
        assert_ne!(names()[1], before[1]);
        drop(gateway);
        let _gateway = Gateway::start(&host, &flags);
        assert_eq!(names(), before);
    });
}

#[test]
fn the_benchmark_times_both_ways() {
    in_lab(|| {
        let mut host = Host::for_images();
        host.set("MVM_IN_LAB", "1");
        let (image, python) = (fixture("sandbox.tar"), fixture("e2b/venv/bin/python"));
        let report = host.json(&format!(
            "bench e2b '{}' --python '{}' --runs 1",
            image.display(),
            python.display()
        ));
        let names = report["series"].as_array().unwrap().iter().map(|series| series.text("name"));
        assert_eq!(Vec::from_iter(names), ["mvm/api/reply", "mvm/sdk/reply"]);
    });
}
