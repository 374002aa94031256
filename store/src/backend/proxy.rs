//! The HTTP proxy that a caller's environment names.

use aws_smithy_http_client::proxy::ProxyConfig;

use crate::{AwsEnv, Error, Result};

/// The addresses that are never reached through a proxy, since a proxy has a loopback and a
/// link-local network of its own. The endpoints that give credentials to containers and to EC2
/// instances are at these addresses.
const DIRECT: &str = "localhost,127.0.0.0/8,::1,169.254.0.0/16,fd00:ec2::/32";

#[derive(Clone, Copy)]
pub(super) enum Scheme {
    Http,
    Https,
}

/// The proxy for the URLs of one scheme. As in curl, a variable's lower-case form comes first.
pub(super) fn config(aws: &AwsEnv, scheme: Scheme) -> Result<ProxyConfig> {
    let first = |names: &[&'static str]| names.iter().find_map(|&it| Some((it, aws.get(it)?)));
    let names = match scheme {
        Scheme::Http => ["http_proxy", "HTTP_PROXY"],
        Scheme::Https => ["https_proxy", "HTTPS_PROXY"],
    };
    let Some((name, url)) = first(&names) else { return Ok(ProxyConfig::disabled()) };
    let exceptions = first(&["no_proxy", "NO_PROXY"]).map_or("", |(_, value)| value);
    // `*` is handled here, because the client would apply it to host names only, and not to
    // addresses.
    if exceptions.split(',').any(|it| it.trim() == "*") {
        return Ok(ProxyConfig::disabled());
    }
    let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let config = match scheme {
        Scheme::Http => ProxyConfig::http(url),
        Scheme::Https => ProxyConfig::https(url),
    };
    // The message leaves the value out, since it may hold a password.
    let shape = "http://[USER:PASSWORD@]HOST:PORT, or the same with https://";
    let invalid = |_| Error::Invalid(format!("cannot use {name}: it must be {shape}"));
    Ok(config.map_err(invalid)?.no_proxy(format!("{DIRECT},{exceptions}")))
}
