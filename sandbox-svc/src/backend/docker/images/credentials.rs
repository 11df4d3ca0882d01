//! Reads the operator's registry credentials (`--registry-auth-file`). Errors here reach clients,
//! so they never quote the file.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bollard::auth::DockerCredentials;

use crate::backend::docker::Engine;
use crate::backend::image_name::Repository;

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("stream did not contain valid UTF-8")]
    NotUtf8,
    #[error("expected Docker's config.json in UTF-8, with `auths` (line {line})")]
    Malformed { line: usize },
    #[error("`auth` is not USER:PASSWORD in base64")]
    MalformedAuth,
}

type Result<T> = std::result::Result<T, CredentialsError>;

impl Engine {
    /// The credentials for an image's registry. The file is read each time, so a rotated password
    /// needs no restart.
    pub(super) async fn credentials(&self, image: &str) -> Result<Option<DockerCredentials>> {
        let Some(path) = &self.settings.images.registry_auth_file else { return Ok(None) };
        credentials_in(&tokio::fs::read(path).await?, &Repository::of(image).registry)
    }
}

/// Parses the format of `~/.docker/config.json` and of Kubernetes' pull secrets.
fn credentials_in(file: &[u8], registry: &str) -> Result<Option<DockerCredentials>> {
    #[derive(serde::Deserialize)]
    struct Config {
        auths: BTreeMap<String, DockerCredentials>,
    }
    let (text, had_errors) = encoding_rs::UTF_8.decode_with_bom_removal(file);
    if had_errors {
        return Err(CredentialsError::NotUtf8);
    }
    // The parser's own message may quote a password, so only the line number is kept.
    let config: Config = serde_json::from_str(&text)
        .map_err(|error| CredentialsError::Malformed { line: error.line() })?;
    let is_wanted = |address: &str| {
        let address = address.split_once("://").map_or(address, |(_, rest)| rest);
        Repository::of(&format!("{address}/")).registry == registry
    };
    let Some((address, mut found)) =
        config.auths.into_iter().find(|(address, _)| is_wanted(address))
    else {
        return Ok(None);
    };
    if let Some(encoded) = found.auth.take().filter(|encoded| !encoded.is_empty()) {
        let pair =
            BASE64_STANDARD.decode(encoded).ok().and_then(|pair| String::from_utf8(pair).ok());
        let pair = pair.as_deref().and_then(|pair| pair.split_once(':'));
        let (user, password) = pair.ok_or(CredentialsError::MalformedAuth)?;
        found.username = Some(user.into());
        found.password = Some(password.into());
    }
    Ok(Some(DockerCredentials { serveraddress: Some(address), ..found }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "\u{feff}{\"auths\": {\r\n\
        \"https://index.docker.io/v1/\": {\"auth\": \"aHViOmE6Yg==\"},\r\n\
        \"registry.test:5000\": {\"username\": \"me\", \"password\": \"secret\"}}}";

    fn login(image: &str) -> Option<(String, String)> {
        let found = credentials_in(CONFIG.as_bytes(), &Repository::of(image).registry).unwrap()?;
        found.username.zip(found.password)
    }

    #[test]
    fn credentials_go_only_to_their_own_registry() {
        assert_eq!(login("team/tool"), Some(("hub".into(), "a:b".into())));
        assert_eq!(login("registry.test:5000/tool:1"), Some(("me".into(), "secret".into())));
        assert_eq!(login("registry.test/tool"), None);
        assert_eq!(login("other.test/registry.test:5000/tool"), None);
    }

    #[test]
    fn an_error_does_not_quote_the_file() {
        let error = credentials_in(br#"{"auths": {"a.test": "secret"}}"#, "a.test").unwrap_err();
        assert!(!format!("{error:#}").contains("secret"), "{error:#}");
    }
}
