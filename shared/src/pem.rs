//! Certificates and keys on disk, checked as they are read so that an error names its file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tonic::transport::{Certificate, Identity};

pub fn certificate(path: &Path) -> Result<Certificate> {
    read::<CertificateDer>(path, "certificate").map(Certificate::from_pem)
}

pub fn identity(cert: Option<&Path>, key: Option<&Path>) -> Result<Option<Identity>> {
    match (cert, key) {
        (None, None) => Ok(None),
        (Some(cert), Some(key)) => {
            let key = read::<PrivateKeyDer>(key, "unencrypted private key")?;
            Ok(Some(Identity::from_pem(certificate(cert)?, key)))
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
