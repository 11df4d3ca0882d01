//! Both ends of TLS for a host that has secrets: the certificate that a sandbox sees, and the check
//! of the real host's.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

const DAY: Duration = Duration::from_secs(86_400);
const PEM_LINE_BYTES: usize = 48;

/// This machine's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::warn!(%error, "cannot read some root certificates");
    }
    found.certs
});

static CLIENT: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ROOTS.iter().cloned());
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Arc::new(
        config
            .expect("the provider has TLS 1.2 and 1.3")
            .with_root_certificates(roots)
            .with_no_client_auth(),
    )
    .into()
});

/// The certificate authority that this service's sandboxes trust. Nothing else does.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    host_key: KeyPair,
}

impl Authority {
    /// A new private key, in PEM.
    pub fn generate_key() -> Result<String, rcgen::Error> {
        Ok(KeyPair::generate()?.serialize_pem())
    }

    /// Only the key has to be stored: a certificate made from it earlier stays valid.
    pub fn new(key: &str) -> Result<Self, rcgen::Error> {
        let key = KeyPair::from_pem(key)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = common_name("Berth sandbox proxy");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key)?.pem();
        Ok(Self { issuer: Issuer::new(params, key), certificate, host_key: KeyPair::generate()? })
    }

    /// In PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Accepts connections as `host`.
    pub(super) fn acceptor(&self, host: &str) -> anyhow::Result<TlsAcceptor> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name = common_name("Berth");
        // Some clients refuse a serial number that they have seen on another certificate.
        params.serial_number = Some(fastrand::u64(1..).into());
        params.not_before = (SystemTime::now() - DAY).into();
        params.not_after = (SystemTime::now() + 30 * DAY).into();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&self.host_key, &self.issuer)?.der().clone();
        let key = PrivatePkcs8KeyDer::from(self.host_key.serialize_der());
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        Ok(Arc::new(config.with_single_cert(vec![certificate], key.into())?).into())
    }
}

fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().expect("`main` installs one").clone()
}

fn common_name(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Fails unless the peer proves that it is `host`.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    host: &str,
    stream: S,
) -> io::Result<client::TlsStream<S>> {
    CLIENT.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream).await
}

/// This machine's roots in PEM, for an image that has none.
pub fn roots() -> &'static str {
    static PEM: LazyLock<String> = LazyLock::new(|| {
        let encode = |root: &CertificateDer<'_>| {
            let lines = root.chunks(PEM_LINE_BYTES).map(|it| BASE64_STANDARD.encode(it) + "\n");
            let lines: String = lines.collect();
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        ROOTS.iter().map(encode).collect()
    });
    &PEM
}
