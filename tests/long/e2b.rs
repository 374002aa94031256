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

const JAVASCRIPT: &str = r#"
import { deepEqual, rejects } from 'node:assert/strict'
import { Sandbox } from 'e2b'
import { Sandbox as Interpreter } from '@e2b/code-interpreter'

const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 600_000 }
const sandbox = await Sandbox.create({ ...patient, envs: { A: 'é $b' }, metadata: { from: 'js' } })
await sandbox.files.write('folder/a', 'text')
deepEqual((await sandbox.commands.run('cat folder/a; echo "$A"', patient)).stdout, 'texté $b\n')
await rejects(sandbox.commands.run('exit 3', patient), { exitCode: 3 })
const event = Promise.withResolvers()
const watch = await sandbox.files.watchDir('folder', event.resolve, patient)
await sandbox.files.remove('folder/a')
deepEqual((await event.promise).name, 'a')
await watch.stop()
const waiting = await sandbox.commands.run('sleep 9999', { ...patient, background: true })
await waiting.disconnect()
await sandbox.pause()
const [info] = await Sandbox.list({ query: { metadata: { from: 'js' } } }).nextItems()
deepEqual([info.sandboxId, info.state], [sandbox.sandboxId, 'paused'])
const [fork] = await (await Sandbox.connect(sandbox.sandboxId, patient)).fork(patient)
deepEqual((await fork.commands.list()).map(it => it.pid), [waiting.pid])
deepEqual([await fork.kill(), await sandbox.kill(), await sandbox.isRunning()], [true, true, false])

const interpreter = await Interpreter.create(patient)
await interpreter.runCode('x = 41', patient)
const done = await interpreter.runCode('print("out"); x + 1', patient)
deepEqual([done.logs.stdout, done.text], [['out\n'], '42'])
await interpreter.kill()
"#;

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
        python("commands files lifecycle access network asynchronous volumes before_restart");
        drop(gateway);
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

#[test]
fn the_python_sdk_builds_a_template() {
    sandbox_store();
    in_lab(|| {
        let host = sandbox_host();
        let _gateway = Gateway::start(&host, &format!("--template 'base={}'", busybox_image()));
        python("templates");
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
