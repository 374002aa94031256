//! Host names, and the patterns that rules match them with.

use std::fmt;
use std::str::FromStr;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A well-formed host name, in lower case and without a final dot. It is never an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostName(String);

impl HostName {
    pub fn parse(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=MAX_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // A resolver takes `10.1` and `0x7f000001` for addresses.
        let ends_in_word = name.rsplit('.').next()?.starts_with(|c: char| c.is_ascii_alphabetic());
        (name.len() <= MAX_NAME && ends_in_word && name.split('.').all(is_label))
            .then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One host name, or with `*.` all names below a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DomainPattern {
    Exact(HostName),
    Below(HostName),
}

impl DomainPattern {
    pub fn matches(&self, name: &HostName) -> bool {
        match self {
            Self::Exact(own) => own == name,
            Self::Below(own) => name.0.strip_suffix(&own.0).is_some_and(|it| it.ends_with('.')),
        }
    }
}

impl FromStr for DomainPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = match text.trim().strip_prefix("*.") {
            Some(domain) => HostName::parse(domain).map(Self::Below),
            None => HostName::parse(text.trim()).map(Self::Exact),
        };
        pattern.ok_or_else(|| {
            format!("{text:?} is no domain; write it like api.example.com or *.example.com")
        })
    }
}

impl fmt::Display for DomainPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Below(name) => write!(f, "*.{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_the_names_below_its_domain_and_no_other() {
        let matching = |pattern: &str| {
            let names =
                "example.com API.example.com. a.b.example.com badexample.com example.com.evil";
            let pattern: DomainPattern = pattern.parse().unwrap();
            Vec::from_iter(
                names.split(' ').filter(|it| pattern.matches(&HostName::parse(it).unwrap())),
            )
        };
        assert_eq!(matching("*.Example.com"), ["API.example.com.", "a.b.example.com"]);
        assert_eq!(matching(" api.example.COM. "), ["API.example.com."]);
    }

    #[test]
    fn an_address_or_a_url_is_no_domain() {
        let long = format!("{}.com", "a".repeat(64));
        for text in [
            "",
            "*",
            "*.",
            "a.*.com",
            "a..com",
            "10.0.0.1",
            "10.1",
            "0x7f000001",
            "https://a.com",
            "é.com",
            &long,
        ] {
            assert!(text.parse::<DomainPattern>().is_err(), "{text}");
        }
    }
}
