//! Where credentials are found. No registry is asked.

use std::env;

use mvm_api::Credentials;
use mvm_api::ErrorCode;
use serde_json::json;

use super::support::*;
use crate::Reference;

#[test]
fn credentials_come_from_dockers_configuration() {
    let fixture = Fixture::new();
    let find = |reference: &str, config: &str| {
        reference
            .parse::<Reference>()
            .unwrap()
            .credentials_in(&fixture.write("config.json", config))
    };
    // This is `user:pass:word`.
    let filed =
        |host: &str| json!({"auths": {host: {"auth": "dXNlcjpwYXNzOndvcmQ="}}, "credsStore": ""});
    let expected = Credentials { username: "user".into(), password: "pass:word".into() };
    for (reference, host) in [
        ("python", "https://index.docker.io/v1/"),
        ("python", "docker.io"),
        ("registry.example:5000/app", "registry.example:5000"),
        ("registry.example/app", "https://registry.example"),
    ] {
        assert_eq!(find(reference, &filed(host).to_string()).unwrap(), Some(expected.clone()));
        assert_eq!(find("other.example/app", &filed(host).to_string()).unwrap(), None);
    }
    assert!(!format!("{expected:?}").contains("pass:word"));
    assert_eq!(find("python", "").unwrap(), None);
    assert_fails(&find("python", "{").unwrap_err(), ErrorCode::BadImage, "does not parse");
    let helper = find("python", r#"{"credsStore": "not-installed"}"#).unwrap_err();
    assert_fails(&helper, ErrorCode::BadImage, "cannot be run");
}

#[test]
fn the_helper_that_docker_config_names_is_asked() {
    const IN_CHILD: &str = "MVM_TEST_HELPER";
    if env::var_os(IN_CHILD).is_some() {
        let find = |text: &str| text.parse::<Reference>().unwrap().docker_credentials();
        let expected = Credentials { username: "user".into(), password: "secret".into() };
        assert_eq!(find("known.example/app").unwrap(), Some(expected));
        assert_eq!(find("unknown.example/app").unwrap(), None);
        assert_fails(
            &find("locked.example/app").unwrap_err(),
            ErrorCode::BadImage,
            "the vault is locked",
        );
        return;
    }
    let fixture = Fixture::new();
    let helper = r#"#!/bin/sh
        read -r host
        case $host in
        known.example) echo '{"Username": "user", "Secret": "secret"}' ;;
        locked.example) echo 'the vault is locked' >&2; exit 1 ;;
        *) echo 'credentials not found in native keychain'; exit 1 ;;
        esac"#;
    fixture.write("helper", helper);
    fixture
        .write("docker/config.json", r#"{"auths": {"known.example": {}}, "credsStore": "test"}"#);
    fixture.shell("install -D helper bin/docker-credential-test");
    let (config, path) = (fixture.path("docker"), fixture.path("bin"));
    let output = run(this_test().env(IN_CHILD, "1").env("DOCKER_CONFIG", config).env("PATH", path));
    assert!(output.contains("1 passed"), "{output}");
}
