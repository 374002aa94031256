//! The flags that say what a guest may reach, and which secrets the host adds to its requests.

use std::path::Path;

use clap::Args;
use mvm_api::{BoundSecret, Net, UpdateOutbound};
use mvm_egress::Rule;
use mvm_wire::egress::Allow;

use super::{OrNone, or_none};

// The flags that open the network to a guest. A service and a build take them too.
#[derive(Args)]
#[group(skip)]
pub struct Outbound {
    /// `out` opens public addresses and DNS, and `restricted` only what --allow lists [default: none]
    #[arg(long, value_name = "none|out|restricted")]
    pub net: Option<Net>,
    /// Let it reach this domain or range; may be repeated
    ///
    /// A domain, such as api.example.com or *.example.com, implies --net restricted. A range alone, such
    /// as 10.0.0.0/8, implies --net out.
    #[arg(long, value_name = "DOMAIN|CIDR[:PORT]")]
    allow: Vec<Rule>,
}

impl Outbound {
    pub fn allow(&self) -> Vec<String> {
        self.allow.iter().map(Rule::to_string).collect()
    }
}

/// The headers of one `--secret`.
#[derive(Clone)]
pub struct Secrets(pub Vec<BoundSecret>);

#[derive(Args)]
#[command(
    next_help_heading = "Outbound rules; each flag replaces its old values, and `none` removes them"
)]
#[group(skip)]
pub struct NewOutbound {
    /// Open public addresses and DNS, or only what --allow lists
    #[arg(long, value_name = "out|restricted")]
    net: Option<Net>,
    /// Let it reach this domain or range; may be repeated
    #[arg(long, value_name = "DOMAIN|CIDR[:PORT]", value_parser = |text: &str| or_none(text, str::parse::<Rule>))]
    allow: Vec<OrNone<Rule>>,
    /// Close this range of public addresses; may be repeated
    #[arg(long, value_name = "CIDR[:PORT]", value_parser = |text: &str| or_none(text, str::parse::<Allow>))]
    deny: Vec<OrNone<Allow>>,
    /// Add the file's `Header: value` lines to its HTTPS requests for the domain; may be repeated
    #[arg(long, value_name = "DOMAIN=FILE", value_parser = |text: &str| or_none(text, read_secrets))]
    secret: Vec<OrNone<Secrets>>,
}

impl From<NewOutbound> for Option<UpdateOutbound> {
    fn from(NewOutbound { net, allow, deny, secret }: NewOutbound) -> Self {
        fn given<T>(flags: Vec<OrNone<T>>) -> Option<impl Iterator<Item = T>> {
            (!flags.is_empty()).then(|| flags.into_iter().filter_map(|flag| flag.0))
        }
        let update = UpdateOutbound {
            net,
            allow: given(allow).map(|rules| rules.map(|it| it.to_string()).collect()),
            deny: given(deny).map(|ranges| ranges.map(|it| it.to_string()).collect()),
            secrets: given(secret).map(|files| files.flat_map(|it| it.0).collect()),
        };
        (update != UpdateOutbound::default()).then_some(update)
    }
}

/// Parses `DOMAIN=FILE`, and reads the file. A secret is never an argument, since any user of the host
/// can read those.
pub(super) fn read_secrets(text: &str) -> Result<Secrets, String> {
    let (domain, path) = text.split_once('=').ok_or("write it as DOMAIN=FILE")?;
    let lines = mvm_files::read_text(Path::new(path));
    parse_secrets(domain, &lines.map_err(|cause| format!("cannot read the file: {cause}"))?)
}

fn parse_secrets(domain: &str, text: &str) -> Result<Secrets, String> {
    let lines = (1..).zip(text.lines().map(str::trim));
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let parse = |(number, line): (usize, &str)| {
        let parts = line.split_once(':');
        let (header, value) = parts.ok_or(format!("line {number} is not `Header: value`"))?;
        let (header, value) = (header.trim().to_owned(), value.trim().to_owned());
        Ok(BoundSecret { domain: domain.to_owned(), header, value })
    };
    match lines.map(parse).collect::<Result<Vec<_>, String>>()? {
        secrets if secrets.is_empty() => Err("the file holds no header".to_owned()),
        secrets => Ok(Secrets(secrets)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_secrets_file_gives_the_same_header() {
        for text in ["X-Key: a:b c", "# for the API\r\n\r\n X-Key :a:b c\t\r\n"] {
            let [secret] = &parse_secrets("a.example", text).unwrap().0[..] else { panic!() };
            assert_eq!([&secret.header, &secret.value], ["X-Key", "a:b c"]);
        }
        assert_eq!(parse_secrets("a", "\nhunter2").err().unwrap(), "line 2 is not `Header: value`");
    }
}
