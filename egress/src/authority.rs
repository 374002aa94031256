//! The host's certificate authority, by which the proxy can answer TLS for a domain that has a secret.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use mvm_files::Durability;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa};
use rcgen::{Issuer, KeyPair, KeyUsagePurpose};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::domain::HostName;

/// An authority whose key is in a file. The file is made when the first VM needs it, and is kept so
/// that a process in a guest still trusts the proxy after a sleep or a fork.
pub struct Authority {
    path: PathBuf,
    loaded: Mutex<Option<Arc<Loaded>>>,
}

struct Loaded {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    /// For the proxy's own connections. It trusts what the host trusts.
    connector: TlsConnector,
}

impl Authority {
    pub fn new(path: PathBuf) -> Self {
        Self { path, loaded: Mutex::default() }
    }

    /// The certificate that a guest must trust, in PEM form. The first call reads files.
    pub fn certificate(&self) -> io::Result<String> {
        Ok(self.load()?.certificate.clone())
    }

    /// Returns what answers the guest as `name`, and what connects to the real server.
    pub(crate) fn intercept(&self, name: &HostName) -> io::Result<(TlsAcceptor, TlsConnector)> {
        let loaded = self.load()?;
        let issue = || {
            let (mut params, key) =
                (CertificateParams::new([name.to_string()])?, KeyPair::generate()?);
            params.distinguished_name.push(DnType::CommonName, "mvm proxy");
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            Ok::<_, rcgen::Error>((params.signed_by(&key, &loaded.issuer)?, key))
        };
        let (certificate, key) = issue().map_err(io::Error::other)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate.into()], key))
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok((Arc::new(config).into(), loaded.connector.clone()))
    }

    fn load(&self) -> io::Result<Arc<Loaded>> {
        let mut loaded = self.loaded.lock();
        if let Some(loaded) = &*loaded {
            return Ok(loaded.clone());
        }
        let new = self.read_or_create_key().and_then(Loaded::new).map_err(|cause| {
            io::Error::other(format!("cannot use the key {}: {cause}", self.path.display()))
        })?;
        Ok(loaded.insert(new.into()).clone())
    }

    fn read_or_create_key(&self) -> io::Result<KeyPair> {
        match mvm_files::read_text(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let key = KeyPair::generate().map_err(io::Error::other)?;
                std::fs::create_dir_all(mvm_files::folder_of(&self.path))?;
                mvm_files::replace(&self.path, key.serialize_pem().as_bytes(), Durability::Synced)?;
                Ok(key)
            }
            text => KeyPair::from_pem(&text?).map_err(io::Error::other),
        }
    }
}

impl Loaded {
    fn new(key: KeyPair) -> io::Result<Self> {
        let mut params = CertificateParams::default();
        // Each host's authority has a name of its own, since clients look an issuer up by its name.
        let name = format!("mvm host {:.16}", hex::encode(params.key_identifier(&key)));
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).map_err(io::Error::other)?.pem();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let connector = Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into();
        Ok(Self { issuer: Issuer::new(params, key), certificate, connector })
    }
}

#[allow(deprecated, reason = "the rest of mvm uses ring too")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
