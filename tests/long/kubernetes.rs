//! The manifests of `deploy/kubernetes`, before a real API server. There is no kubelet, so no pod runs.

use serde_json::Value;

use super::installs::{checkout, packages};
use super::machine::Machine;
use crate::support::*;

fn api_server() -> Machine {
    let mut machine = Machine::new();
    machine.set("KUBECONFIG", machine.path("kubeconfig"));
    machine.run(
        "openssl genrsa -out accounts.key 2048
        echo only-for-tests,admin,1,system:masters > tokens.csv
        kubectl config set-cluster test --server https://127.0.0.1:6443 --certificate-authority certs/apiserver.crt
        kubectl config set-credentials admin --token only-for-tests
        kubectl config set-context test --cluster test --user admin --namespace mvm
        kubectl config use-context test",
        &[],
    );
    machine.start("etcd", "etcd --data-dir /run/etcd");
    machine.start(
        "apiserver",
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --token-auth-file tokens.csv \
         --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
         --service-cluster-ip-range 192.0.2.0/24 --allow-privileged --service-account-issuer test \
         --service-account-key-file accounts.key --service-account-signing-key-file accounts.key",
    );
    wait_until("the API server is ready", || machine.succeeds("kubectl get --raw /readyz"));
    machine
}

#[test]
fn a_real_api_server_accepts_the_manifests_and_admits_their_pods() {
    let machine = api_server();
    let folder = checkout().join("deploy/kubernetes");
    let strictly = "--validate=strict --warnings-as-errors";
    let applied = machine.run(&format!(r#"kubectl apply {strictly} -k "$1""#), &[&folder]);
    assert_eq!(
        applied,
        "namespace/mvm created\ncronjob.batch/mvm-gc created\ndaemonset.apps/mvm created"
    );
    let mistyped = format!(
        r#"! kubectl kustomize "$1" | sed s/hostPID/hostPid/ | kubectl apply {strictly} -f - 2>&1"#
    );
    assert_has(&machine.run(&mistyped, &[&folder]), "unknown field");

    // A controller would make the account and the pods. Only the collector's passes the strictest policy.
    machine.run(
        "kubectl create namespace strict
        kubectl label namespace strict pod-security.kubernetes.io/enforce=restricted
        for namespace in mvm strict; do kubectl -n $namespace create serviceaccount default; done",
        &[],
    );
    let is_admitted = |object: &str, namespace: &str| {
        machine.succeeds(&format!(
            r#"kubectl get {object} -o json |
               jq '(.spec.jobTemplate // .).spec.template | {{apiVersion: "v1", kind: "Pod", metadata: {{name: "pod"}}, spec}}' |
               kubectl -n {namespace} create {strictly} --dry-run=server -f -"#
        ))
    };
    assert!(is_admitted("daemonset/mvm", "mvm") && !is_admitted("daemonset/mvm", "strict"));
    assert!(is_admitted("cronjob/mvm-gc", "mvm") && is_admitted("cronjob/mvm-gc", "strict"));
}

#[test]
fn the_containers_commands_work_as_plain_processes() {
    packages();
    needs_kvm!();
    let mut machine = Machine::new();
    machine.install_tarball();
    machine.set("MVM_STORE", machine.path("store"));
    machine.set("NODE_IP", "127.0.0.1");
    machine.run(
        "mkdir -p /etc/mvm; cd /etc/mvm; openssl rand -hex 32 > token; chmod 400 token
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt -subj /CN=mvm",
        &[],
    );
    let line = |file: &str, index: usize| {
        let filter = format!(
            "(.spec.jobTemplate // .).spec.template.spec.containers[{index}] \
             | [\"env\"] + [.env[] | select(.value) | .name + \"=\" + .value] + .command + .args | @sh"
        );
        let script = r#"kubectl patch --local -f "$1" --type merge -p {} -o json | jq -r "$2""#;
        machine.run(script, &[&checkout().join("deploy/kubernetes").join(file), &filter])
    };
    // This leaves a daemon that was started on demand.
    machine.boot("vm", TINY);
    machine.ok("snapshot create vm app --stop --label pool=app");
    machine.start("daemon", &line("daemonset.yaml", 0));
    wait_until("the probe passes", || machine.succeeds("curl -fk https://127.0.0.1:7070/health"));
    machine.start("pools", &line("daemonset.yaml", 1));
    let ready = |pools: Value| pools[0]["ready"] == 2;
    wait_until("the pool is full", || ready(machine.json("pool list")));
    let collect = line("cronjob.yaml", 0);
    machine.run(&collect, &[]);
    assert!(!machine.succeeds(&format!("MVM_STORE=mistyped {collect}")));
}
