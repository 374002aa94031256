//! E2B's network settings, and the rules of mvm's that they stand for.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use mvm_client::api::{BoundSecret, Instance, Net, UpdateOutbound};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// What a sandbox may reach. An update replaces all of it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Egress {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub rules: BTreeMap<String, Vec<DomainRule>>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DomainRule {
    transform: Transform,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

/// Who may reach a sandbox's ports, and what they see of a request.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Ingress {
    pub allow_public_traffic: Option<bool>,
    /// The `Host` header that the sandbox's servers get, in which `${PORT}` stands for the port.
    pub mask_request_host: Option<String>,
}

/// Splits the `network` of a new sandbox, and refuses by name what it has besides.
pub(crate) fn parse(mut network: serde_json::Map<String, Value>) -> Result<(Ingress, Egress)> {
    let ingress = ["allowPublicTraffic", "maskRequestHost"]
        .into_iter()
        .filter_map(|key| network.remove_entry(key));
    let ingress = crate::routes::from_json(Value::Object(ingress.collect()))?;
    Ok((ingress, crate::routes::from_json(network.into())?))
}

impl Egress {
    /// Sets a VM's outbound rules. `operators` are the private ranges that the operator has opened.
    pub fn apply(&self, operators: &[String], instance: &mut Instance) -> Result<()> {
        let parse = |text: &String| {
            text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from))
        };
        let mut denied = Vec::new();
        for entry in &self.deny_out {
            let range = parse(entry)
                .map_err(|_| Error::invalid(format!("denyOut takes no {entry:?}, only ranges")))?;
            // No IPv6 packet leaves a guest.
            denied.extend(Some(range).filter(|it| it.addr().is_ipv4()));
        }
        let is_closed = self.allow_internet_access == Some(false)
            || denied.iter().any(|it| it.prefix_len() == 0);
        let rule = |entry: &String| match parse(entry) {
            // A range of a user's must not open the host or its private network.
            Ok(IpNet::V4(range)) => Ok(format!("public:{range}")),
            Err(_) if entry.trim() == "*" => Ok("public:0.0.0.0/0".to_owned()),
            Err(_)
                if !entry.contains([':', '/'])
                    && entry.contains(|c: char| c.is_ascii_alphabetic()) =>
            {
                // Otherwise its creator would take an open sandbox for a closed one.
                is_closed.then(|| entry.clone()).ok_or_else(|| {
                    Error::invalid("a domain in allowOut needs 0.0.0.0/0 in denyOut")
                })
            }
            _ => Err(Error::invalid(format!(
                "allowOut takes no {entry:?}, only IPv4 ranges and domains"
            ))),
        };
        instance.allow = self.allow_out.iter().map(rule).collect::<Result<_>>()?;
        // What is allowed wins over what is denied, so a user who denies anything does without these.
        instance
            .allow
            .extend(operators.iter().filter(|_| !is_closed && denied.is_empty()).cloned());
        instance.net = Some(if is_closed { Net::Restricted } else { Net::Out });
        instance.deny = denied.iter().filter(|_| !is_closed).map(IpNet::to_string).collect();
        instance.secrets = self.secrets()?;
        Ok(())
    }

    pub fn to_update(&self, operators: &[String]) -> Result<UpdateOutbound> {
        let mut new = Instance::default();
        self.apply(operators, &mut new)?;
        Ok(UpdateOutbound {
            net: new.net,
            allow: Some(new.allow),
            deny: Some(new.deny),
            secrets: Some(new.secrets),
        })
    }

    fn secrets(&self) -> Result<Vec<BoundSecret>> {
        let mut secrets = Vec::new();
        for (domain, rules) in &self.rules {
            for (header, value) in rules.iter().flat_map(|rule| rule.transform.headers.clone()) {
                if value.contains("${e2b.") {
                    return Err(Error::unsupported(
                        "stored secrets and identity tokens in a header; give its value",
                    ));
                }
                secrets.push(BoundSecret { domain: domain.clone(), header, value });
            }
        }
        Ok(secrets)
    }

    /// The settings for a reply, in which each header's value is hidden.
    pub fn describe(&self, ingress: &Ingress, is_public: bool) -> Value {
        let mut rules = self.rules.clone();
        for rule in rules.values_mut().flatten() {
            rule.transform.headers.values_mut().for_each(|value| *value = "(hidden)".to_owned());
        }
        let mut described = json!({
            "allowPublicTraffic": is_public && ingress.allow_public_traffic != Some(false),
            "allowOut": self.allow_out,
            "denyOut": self.deny_out,
            "rules": rules,
        });
        ingress
            .mask_request_host
            .iter()
            .for_each(|mask| described["maskRequestHost"] = mask.clone().into());
        described
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(settings: Value) -> Result<(Option<Net>, String)> {
        let new =
            crate::routes::from_json::<Egress>(settings)?.to_update(&["10.9.0.0/16".to_owned()])?;
        Ok((new.net, [new.allow.unwrap().join(" "), new.deny.unwrap().join(" ")].join(" | ")))
    }

    #[test]
    fn the_sdks_settings_become_rules_that_open_nothing_private() {
        for (settings, net, expected) in [
            (json!({}), Net::Out, "10.9.0.0/16 | "),
            (json!({"allow_internet_access": false}), Net::Restricted, " | "),
            (json!({"denyOut": ["8.8.8.8", "::/0"]}), Net::Out, " | 8.8.8.8/32"),
            (
                json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["*.a.com", "0.0.0.0/1"]}),
                Net::Restricted,
                "*.a.com public:0.0.0.0/1 | ",
            ),
        ] {
            assert_eq!(rules(settings).unwrap(), (Some(net), expected.to_owned()));
        }
        for entry in ["10.0.0.1:80", "010.0.0.1", "public:10.0.0.1", "::1", "a.com"] {
            assert!(rules(json!({"allowOut": [entry]})).is_err(), "{entry}");
        }
        let refusal = rules(json!({"egressProxy": {"address": "a:1"}})).unwrap_err().message;
        assert_eq!(refusal, "mvm does not support `egressProxy`");
    }
}
