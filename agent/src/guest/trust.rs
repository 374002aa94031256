//! Makes the guest trust the host's certificate authority, for a VM that has a bound secret.
//!
//! The certificate is added to the image's own bundles, which most programs read. The programs that
//! bring their own list are pointed to it by environment variables.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use parking_lot::Mutex;

use super::vm_files;
use super::workload::Workload;
use crate::Context;

/// Where Debian and Alpine, Red Hat, and SUSE keep the authorities that the system trusts.
const BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
/// The variables that name a whole bundle.
const BUNDLE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"];
/// The lines between which a bundle has the certificate.
const BEGIN: &str = "\n# Begin of mvm's authority\n";
const END: &str = "# End of mvm's authority\n";
/// The files in `/run/mvm` with the certificate, and with the variables.
const CERTIFICATE: &str = "ca.pem";
const VARIABLES: &str = "ca.env";

struct Trusted {
    certificate: String,
    variables: Vec<(String, String)>,
}

static TRUSTED: Mutex<Option<Trusted>> = Mutex::new(None);

/// The variables that each new command gets, unless it has its own.
pub(super) fn variables() -> Vec<(String, String)> {
    TRUSTED.lock().as_ref().map(|it| it.variables.clone()).unwrap_or_default()
}

/// Trusts `certificate` in place of the one before. No file is touched if that is the same.
pub(super) fn set(workload: &Workload, certificate: Option<&str>) -> io::Result<()> {
    let mut trusted = TRUSTED.lock();
    if trusted.as_ref().map(|it| it.certificate.as_str()) == certificate {
        return Ok(());
    }
    let bundle = edit_bundles(workload, certificate)?;
    *trusted = None;
    let Some(certificate) = certificate else {
        return [CERTIFICATE, VARIABLES]
            .iter()
            .try_for_each(|it| fs::remove_file(vm_files::shared(it)));
    };
    let whole =
        bundle.iter().flat_map(|path| BUNDLE_VARIABLES.map(|name| (name, path.to_string())));
    let extra = ("NODE_EXTRA_CA_CERTS", format!("/run/mvm/{CERTIFICATE}"));
    let variables = Vec::from_iter(whole.chain([extra]).map(|(name, it)| (name.to_owned(), it)));
    let lines: String =
        variables.iter().flat_map(|(name, value)| [name, "=", value, "\n"]).collect();
    for (name, text) in [(CERTIFICATE, certificate), (VARIABLES, &lines)] {
        vm_files::create_read_only(&vm_files::shared(name))?.write_all(text.as_bytes())?;
    }
    *trusted = Some(Trusted { certificate: certificate.to_owned(), variables });
    Ok(())
}

/// Calls `export` while the bundles lack the certificate, so that no image trusts this host.
pub(super) fn without_authority(
    workload: &Workload,
    export: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let certificate = TRUSTED.lock().as_ref().map(|it| it.certificate.clone());
    let exported = edit_bundles(workload, None).and_then(|_| export());
    edit_bundles(workload, certificate.as_deref()).and(exported)
}

/// Gives each bundle this certificate and no earlier one. Returns the first bundle that the image has.
fn edit_bundles(
    workload: &Workload,
    certificate: Option<&str>,
) -> io::Result<Option<&'static str>> {
    workload.with_files(|| {
        let found = Vec::from_iter(BUNDLES.into_iter().filter(|path| Path::new(path).is_file()));
        for path in &found {
            let old = match fs::read_to_string(path) {
                Err(error) if error.kind() == ErrorKind::InvalidData => continue,
                read => read.context(format_args!("read {path}"))?,
            };
            let new = with_certificate(&old, certificate);
            if new != old {
                replace(path, &new).context(format_args!("write {path}"))?;
            }
        }
        Ok(found.first().copied())
    })
}

/// Replaces a file in one step, so that no reader finds it cut short.
fn replace(path: &str, text: &str) -> io::Result<()> {
    let path = fs::canonicalize(path)?;
    let new = path.with_extension("mvm-new");
    fs::write(&new, text)?;
    fs::set_permissions(&new, path.metadata()?.permissions())?;
    fs::rename(new, path)
}

fn with_certificate(bundle: &str, certificate: Option<&str>) -> String {
    let without = || {
        let (before, rest) = bundle.split_once(BEGIN)?;
        Some([before, rest.split_once(END)?.1].concat())
    };
    let added = certificate.map(|certificate| [BEGIN, certificate, END].concat());
    without().unwrap_or_else(|| bundle.to_owned()) + &added.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_has_only_the_last_certificate_and_keeps_its_own() {
        let second = with_certificate(
            &(with_certificate("own", Some("first\n")) + "later"),
            Some("second\n"),
        );
        assert!(second.contains("second") && !second.contains("first"));
        assert_eq!(with_certificate(&second, None), "ownlater");
    }
}
