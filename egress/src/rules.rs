//! A VM's rules for outbound traffic, and what they permit.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use hyper::header::{self, HeaderName, HeaderValue};
use mvm_api::{BoundSecret, Instance, Net};
use mvm_wire::egress::{Allow, Egress};

use crate::domain::{DomainPattern, HostName};

/// The most entries in each of `allow`, `deny` and `secrets`.
const MAX_RULES: usize = 256;
const MAX_SECRET: usize = 8 << 10;
/// The ports that a domain's rule opens if it names none.
const WEB_PORTS: [u16; 2] = [80, 443];
/// The headers that say where a request goes and where it ends, which a secret must not change.
const FRAMING_HEADERS: [HeaderName; 5] = [
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::HOST,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// One value of `--allow`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `ADDRESS[/PREFIX][:PORT]`, which opens private addresses too.
    Range(Allow),
    /// `public:ADDRESS[/PREFIX][:PORT]`, which opens only the range's public addresses.
    PublicRange(Allow),
    /// `DOMAIN[:PORT]`
    Domain(DomainPattern, Option<u16>),
}

impl Rule {
    /// Whether the rule closes all else, unless `--net` says otherwise. Whoever names a part of the
    /// internet does not mean to open the rest.
    pub fn implies_restricted(&self) -> bool {
        !matches!(self, Self::Range(_))
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        if let Some(range) = text.strip_prefix("public:") {
            let parsed: Allow = range.parse()?;
            return match parsed.has_public_address() {
                true => Ok(Self::PublicRange(parsed)),
                false => Err(format!("{range} has no public address")),
            };
        }
        let domain = || match text.split_once(':') {
            Some((name, port)) => Some(Self::Domain(
                name.parse().ok()?,
                Some(port.parse().ok().filter(|&it| it > 0)?),
            )),
            None => Some(Self::Domain(text.parse().ok()?, None)),
        };
        text.parse().map(Self::Range).ok().or_else(domain).ok_or_else(|| {
            format!(
                "{text:?} is no IPv4 range and no domain; write it like 10.0.0.0/8, 10.1.2.3:5432, \
                 api.example.com or *.example.com"
            )
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::PublicRange(range) => write!(f, "public:{range}"),
            Self::Domain(pattern, None) => pattern.fmt(f),
            Self::Domain(pattern, Some(port)) => write!(f, "{pattern}:{port}"),
        }
    }
}

/// A header that is added to the HTTPS requests for a domain.
#[derive(Clone)]
struct Secret {
    domain: DomainPattern,
    header: HeaderName,
    value: HeaderValue,
}

impl Secret {
    /// No error quotes the value, or a header's name that may be a misplaced value.
    fn parse(BoundSecret { domain, header, value }: &BoundSecret) -> Result<Self, String> {
        let domain: DomainPattern = domain.parse()?;
        let problem = |what: &str| format!("the secret for {domain} {what}");
        let header: HeaderName = header.parse().map_err(|_| problem("has no valid header name"))?;
        if FRAMING_HEADERS.contains(&header) {
            return Err(problem(&format!("cannot set the header {header}")));
        } else if value.len() > MAX_SECRET {
            return Err(problem(&format!("is over {} KiB", MAX_SECRET >> 10)));
        }
        let value = value.parse().map_err(|_| problem("holds a control character"))?;
        Ok(Self { domain, header, value })
    }
}

/// The checked rules of a VM that has outbound access.
// It holds secrets, so it has no `Debug`.
#[derive(Clone)]
pub struct Rules {
    /// Whether all is denied that `allowed` does not list.
    is_restricted: bool,
    allowed: Vec<Rule>,
    denied: Vec<Allow>,
    secrets: Vec<Secret>,
}

impl Rules {
    /// Returns `None` for a VM without outbound access.
    pub fn of(instance: &Instance) -> Result<Option<Self>, String> {
        let Instance { net, allow, deny, secrets, .. } = instance;
        if allow.len().max(deny.len()).max(secrets.len()) > MAX_RULES {
            return Err(format!("allow, deny and secrets have at most {MAX_RULES} entries each"));
        }
        let allowed: Vec<Rule> = parse_all("allow", allow, |it| it.parse())?;
        let denied = parse_all("deny", deny, |it| it.parse())?;
        let secrets = parse_all("secrets", secrets, Secret::parse)?;
        let is_restricted = match net {
            Some(Net::None) if !allowed.is_empty() => {
                return Err("--allow needs outbound access, which --net none turns off".to_owned());
            }
            Some(Net::Restricted) => true,
            Some(Net::Out) => false,
            None if !allowed.is_empty() => allowed.iter().any(Rule::implies_restricted),
            _ if denied.is_empty() && secrets.is_empty() => return Ok(None),
            _ => return Err("--deny and --secret need --net out, or an --allow".to_owned()),
        };
        if is_restricted && !denied.is_empty() {
            return Err("--deny needs --net out, since --net restricted denies all else".to_owned());
        }
        Ok(Some(Self { is_restricted, allowed, denied, secrets }))
    }

    pub fn net(&self) -> Net {
        if self.is_restricted { Net::Restricted } else { Net::Out }
    }

    /// Whether the rules go beyond the VMM's own filter, which knows only `ranges`.
    pub fn need_filter(&self) -> bool {
        self.is_restricted || !self.denied.is_empty() || self.has_secrets()
    }

    pub fn has_secrets(&self) -> bool {
        !self.secrets.is_empty()
    }

    /// The ranges that are open whether or not they are public.
    pub fn ranges(&self) -> Vec<Allow> {
        let range = |rule: &Rule| if let Rule::Range(it) = rule { Some(*it) } else { None };
        self.allowed.iter().filter_map(range).collect()
    }

    /// Whether a packet may go to this address. `egress` has the `ranges`.
    pub(crate) fn permit_address(
        &self,
        egress: &Egress,
        address: Ipv4Addr,
        port: Option<u16>,
    ) -> bool {
        let is_listed =
            |rule: &Rule| matches!(rule, Rule::PublicRange(it) if it.covers(address, port));
        let is_denied = self.is_restricted || self.denied.iter().any(|it| it.covers(address, port));
        egress.is_allowed(address, port)
            || egress.is_public(address) && (!is_denied || self.allowed.iter().any(is_listed))
    }

    /// Whether the proxy may look `name` up, for a connection to `port`.
    pub(crate) fn permit_name(&self, name: &HostName, port: u16) -> bool {
        !self.is_restricted || self.list(name, port)
    }

    /// Whether the proxy may connect to an address that `name` has resolved to.
    pub(crate) fn permit_resolved(
        &self,
        egress: &Egress,
        name: &HostName,
        (address, port): (Ipv4Addr, u16),
    ) -> bool {
        self.permit_address(egress, address, Some(port))
            || self.list(name, port) && egress.is_public(address)
    }

    /// Whether the guest's connections to `name` are to go through the proxy.
    pub(crate) fn use_proxy_for(&self, name: &HostName) -> bool {
        let is_listed = |rule: &Rule| matches!(rule, Rule::Domain(it, _) if it.matches(name));
        match self.is_restricted {
            true => self.allowed.iter().any(is_listed),
            false => {
                self.secrets_for(name).next().is_some()
                    || !self.denied.is_empty() && self.allowed.iter().any(is_listed)
            }
        }
    }

    pub(crate) fn secrets_for<'a>(
        &'a self,
        name: &'a HostName,
    ) -> impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)> {
        let bound = self.secrets.iter().filter(|secret| secret.domain.matches(name));
        bound.map(|secret| (&secret.header, &secret.value))
    }

    /// Whether a domain's rule opens this port of `name`.
    fn list(&self, name: &HostName, port: u16) -> bool {
        self.allowed.iter().any(|rule| match rule {
            Rule::Domain(pattern, Some(only)) => pattern.matches(name) && port == *only,
            Rule::Domain(pattern, None) => pattern.matches(name) && WEB_PORTS.contains(&port),
            Rule::Range(_) | Rule::PublicRange(_) => false,
        })
    }
}

fn parse_all<T, U>(
    field: &str,
    items: &[T],
    parse: impl Fn(&T) -> Result<U, String>,
) -> Result<Vec<U>, String> {
    items.iter().map(|item| parse(item).map_err(|why| format!("{field}: {why}"))).collect()
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddrV4;

    use super::*;

    fn rules(net: Option<Net>, allow: &str, deny: &str) -> Result<Option<Rules>, String> {
        let [allow, deny] =
            [allow, deny].map(|it| it.split_whitespace().map(String::from).collect());
        Rules::of(&Instance { net, allow, deny, ..Instance::default() })
    }

    /// Those of some addresses that are open: directly, or as what `name` has resolved to.
    fn open(rules: &Rules, name: Option<&str>) -> Vec<&'static str> {
        let egress = Egress {
            gateway: [192, 0, 0, 1].into(),
            resolver: [192, 0, 0, 3].into(),
            host_addresses: vec![[203, 0, 113, 9].into()],
            allowed: rules.ranges(),
        };
        let is_open = |text: &&str| {
            let to: SocketAddrV4 = text.parse().unwrap();
            match name.map(|it| HostName::parse(it).unwrap()) {
                Some(name) => {
                    rules.permit_name(&name, to.port())
                        && rules.permit_resolved(&egress, &name, (*to.ip(), to.port()))
                }
                None => rules.permit_address(&egress, *to.ip(), Some(to.port())),
            }
        };
        let all = "203.0.113.2:443 203.0.113.2:22 203.0.113.9:443 198.51.100.1:443 10.0.0.1:443 \
                   127.0.0.1:443 169.254.169.254:80";
        all.split(' ').filter(is_open).collect()
    }

    #[test]
    fn a_domain_opens_the_web_ports_of_its_public_addresses_and_closes_all_else() {
        let rules = rules(None, "api.example.com", "").unwrap().unwrap();
        assert_eq!(open(&rules, Some("api.example.com")), ["203.0.113.2:443", "198.51.100.1:443"]);
        assert_eq!([open(&rules, Some("example.com")), open(&rules, None)], [[""; 0]; 2]);
    }

    #[test]
    fn a_name_leads_to_a_private_address_only_if_a_range_opens_that() {
        let rules = rules(None, "*.corp:443 10.0.0.1", "").unwrap().unwrap();
        let expected = ["203.0.113.2:443", "198.51.100.1:443", "10.0.0.1:443"];
        assert_eq!(open(&rules, Some("git.corp")), expected);
    }

    #[test]
    fn a_public_range_opens_no_private_address_and_not_the_host() {
        let rules = rules(None, "public:0.0.0.0/0:443", "").unwrap().unwrap();
        assert_eq!(open(&rules, None), ["203.0.113.2:443", "198.51.100.1:443"]);
        assert_eq!(
            "public:10.1.0.0/16".parse::<Rule>().unwrap_err(),
            "10.1.0.0/16 has no public address"
        );
    }

    #[test]
    fn what_is_allowed_wins_over_what_is_denied() {
        let rules = rules(Some(Net::Out), "public:203.0.113.2:22 a.example", "203.0.113.0/24");
        let rules = rules.unwrap().unwrap();
        assert_eq!(open(&rules, None), ["203.0.113.2:22", "198.51.100.1:443"]);
        assert!(open(&rules, Some("a.example")).contains(&"203.0.113.2:443"));
        assert!(!open(&rules, Some("b.example")).contains(&"203.0.113.2:443"));
    }

    #[test]
    fn a_range_alone_means_what_it_did_in_the_first_release() {
        let rules = rules(None, "10.0.0.1", "").unwrap().unwrap();
        assert!(rules.net() == Net::Out && !rules.need_filter());
    }

    #[test]
    fn a_bad_secret_is_refused_and_not_quoted() {
        for (header, value) in
            [("Bearer hunter2", ""), ("Host", "hunter2"), ("A", "hunter2\r\nB: c")]
        {
            let (domain, header, value) = ("a.example".into(), header.into(), value.into());
            let secrets = vec![BoundSecret { domain, header, value }];
            let instance = Instance { net: Some(Net::Out), secrets, ..Instance::default() };
            let problem = Rules::of(&instance).err().unwrap();
            assert!(problem.contains("a.example") && !problem.contains("hunter2"), "{problem}");
        }
    }
}
