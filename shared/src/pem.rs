//! Certificates and keys on disk, checked as they are read so that an error names its file.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{RootCertStore, ServerConfig, crypto::CryptoProvider, server::WebPkiClientVerifier};
use tonic::transport::{Certificate, Identity};

pub fn certificate(path: &Path) -> Result<Certificate> {
    read::<CertificateDer>(path, "certificate").map(Certificate::from_pem)
}

pub fn identity(cert: Option<&Path>, key: Option<&Path>) -> Result<Option<Identity>> {
    Ok(read_pair(cert, key)?.map(|(cert, key)| Identity::from_pem(cert, key)))
}

/// A server's side of TLS. With `client_ca`, every client needs a certificate that it signed.
pub fn server_config(
    cert: Option<&Path>,
    key: Option<&Path>,
    client_ca: Option<&Path>,
) -> Result<Option<ServerConfig>> {
    let Some((cert, key)) = read_pair(cert, key)? else { return Ok(None) };
    let provider = CryptoProvider::get_default().context("no TLS implementation is installed")?;
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(chain(&read::<CertificateDer>(path, "certificate")?)?);
            let verifier =
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone());
            verifier.build().context("cannot use --tls-client-ca")?
        }
    };
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain(&cert)?, PrivateKeyDer::from_pem_slice(key.as_bytes())?);
    config.map(Some).context("cannot use --tls-cert and --tls-key")
}

fn chain(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>();
    chain.context("one of the certificates in a --tls-* file is malformed")
}

fn read_pair(cert: Option<&Path>, key: Option<&Path>) -> Result<Option<(String, String)>> {
    match (cert, key) {
        (None, None) => Ok(None),
        (Some(cert), Some(key)) => {
            let key = read::<PrivateKeyDer>(key, "unencrypted private key")?;
            Ok(Some((read::<CertificateDer>(cert, "certificate")?, key)))
        }
        (Some(cert), None) => bail!("the certificate {} needs its key too", cert.display()),
        (None, Some(key)) => bail!("the key {} needs its certificate too", key.display()),
    }
}

fn read<T: PemObject>(path: &Path, what: &str) -> Result<String> {
    let name = path.display();
    let bytes = std::fs::read(path).with_context(|| format!("cannot read the {what} {name}"))?;
    let (pem, _) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
    T::from_pem_slice(pem.as_bytes()).map_err(|_| anyhow!("{name} holds no {what} in PEM form"))?;
    Ok(pem.into_owned())
}
