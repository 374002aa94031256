//! `mvm build`, from a registry on loopback.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use super::registry::Registry;
use super::{sandbox_host, sandbox_store};
use crate::support::*;

const SECRET: &str = "build-secret-7c1e94";
/// Each `RUN` prints `ran N`, which its own line in the log does not hold.
const DOCKERFILE: &str = r#"ARG BASE
FROM ${BASE} AS first
ARG GREETING=none
RUN --mount=type=secret,id=token <<END
echo ran $((0 + 1))
echo "$GREETING $(wc -c </run/secrets/token)" >/made
END

FROM ${BASE}
COPY --from=first /made /www/made
COPY . /context
RUN echo ran $((1 + 1)); echo old >/www/index.html
"#;

#[test]
fn a_build_runs_only_changed_steps_keeps_its_secrets_and_leaves_the_name_after_a_failure() {
    sandbox_store();
    in_lab(|| {
        let host = sandbox_host();
        let registry = Registry::serve(&host.path("registry"), &host);
        let base = format!("{}/busybox:v1", registry.1);
        run(Command::new("skopeo")
            .args(["copy", "-q", "--dest-tls-verify=false"])
            .args([format!("oci:{}", busybox_image()), format!("docker://{base}")]));
        fs::create_dir(host.path("app")).unwrap();
        let files = [("kept", ""), ("left.log", ""), (".dockerignore", "*.log\r\nDockerfile\r\n")];
        for (name, text) in files {
            fs::write(host.path("app").join(name), text).unwrap();
        }
        run(Command::new("head")
            .args(["-c", "2M", "/dev/urandom"])
            .stdout(fs::File::create(host.path("app/kept")).unwrap()));
        fs::write(host.path("token"), SECRET).unwrap();
        let sizes = format!("--build-memory 512 --ready-timeout {}", TIMEOUT.as_secs());
        let build = |dockerfile: &str, flags: &str| {
            fs::write(host.path("app/Dockerfile"), dockerfile).unwrap();
            let output = host.output(&format!(
                "--json build -t app app --build-arg BASE={base} --build-arg 'GREETING=a $b' \
                 --secret id=token,src=token {sizes} {flags}"
            ));
            let log = String::from_utf8(output.stderr).unwrap();
            println!("{log}");
            let ran = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("ran ")));
            let built = serde_json::from_slice::<serde_json::Value>(&output.stdout).ok();
            (
                built.filter(|_| output.status.success()).map(|it| it.number("stored_bytes")),
                ran.join(" "),
                log,
            )
        };

        assert!(matches!(build(DOCKERFILE, ""), (Some(2_000_000..), ran, _) if ran == "1 2"));
        let changed = DOCKERFILE.replace("echo old", "echo new");
        let (stored_bytes, ran, _) = build(&changed, "--ready-port 80 --memory 256");
        assert!(stored_bytes.unwrap() < 1_000_000 && ran == "2", "{stored_bytes:?} {ran}");
        assert!(host.json("snapshot inspect app")["working_set"].is_object());
        assert!(host.names("image list").iter().all(|name| !name.contains("-build-")));
        host.clone_of("app --name vm");
        let seen = host.sh("vm", "wget -qO- localhost; cat /www/made; ls -A /context");
        assert_eq!(seen, format!("new\na $b {}\n.dockerignore\nkept", SECRET.len()));
        let secret = regex::bytes::Regex::new(SECRET).unwrap();
        for map in ["disk", "memory", "disk1"] {
            export_map(&host, "app", map, &host.path(map));
            assert!(!secret.is_match(&data_of(&host.path(map))), "{map}");
        }

        let before = [host.json("image list"), host.json("snapshot list")];
        let (stored_bytes, ran, log) = build(&(changed + "RUN echo ran $((1 + 2)); exit 7\n"), "");
        assert_eq!((stored_bytes, &*ran), (None, "3"));
        assert_has(&log, "line 13 has failed: RUN echo ran");
        assert_eq!([host.json("image list"), host.json("snapshot list")], before);
        assert_eq!(host.names("ps -a"), ["vm"]);

        fs::write(host.path("app/Dockerfile"), "FROM sandbox\nRUN echo ran 4; sleep infinity\n")
            .unwrap();
        let mut endless = host.spawn(&format!("build -t app app {sizes} --ready-port 80"));
        let mut log = BufReader::new(endless.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.any(|line| line == "ran 4"));
        signal(endless.id().into(), Signal::SIGINT);
        assert_eq!(endless.wait().unwrap().code(), Some(130));
        assert_eq!([host.json("image list"), host.json("snapshot list")], before);
        assert_eq!(host.names("ps -a"), ["vm"]);
    });
}
