//! Pulls a missing image, with the operator's credentials if the tenant has been granted it.

use std::collections::BTreeMap;

use anyhow::Context;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use berth_api::sandbox::v1::prepare_image_response::Update;
use bollard::auth::DockerCredentials;

use super::access::Right;
use super::names::{Repository, with_tag};
use super::{ImageError, Images, Progress, denied, unavailable};
use crate::engine::{EngineError, Image};

impl Images {
    #[tracing::instrument(name = "pull image", skip(self, progress))]
    pub(super) async fn pull(
        &self,
        tenant: &str,
        image: &str,
        progress: &Progress,
    ) -> Result<Image, ImageError> {
        let right = self.right(tenant, image);
        if right == Right::Reserved {
            return Err(denied(tenant, image));
        }
        let reference = with_tag(image);
        if reference == "berth-base:latest" {
            return Err(unavailable(image, "make it with `berth-sandbox build-image`"));
        }
        if !self.settings.may_pull {
            return Err(unavailable(image, "pull or build it there, since --pull is `never`"));
        }
        // Docker Hub limits anonymous pulls, and none of its official images is private.
        let may_log_in = right == Right::Granted || Repository::of(image).is_official();
        let credentials = if may_log_in { self.credentials(image).await } else { Ok(None) };
        let credentials = credentials.map_err(|error| {
            unavailable(image, format!("--registry-auth-file cannot be used: {error:#}"))
        })?;
        let grant =
            if may_log_in { String::new() } else { format!(" and --grant-image {tenant}=PREFIX") };
        let _ = progress.send(Update::Step("pull".into()));
        let report = |status| drop(progress.send(Update::Log(status)));
        match self.engine.pull(&reference, credentials, report).await {
            Ok(()) => {
                let pulled = self.engine.image(image).await?;
                let pulled = pulled.ok_or(unavailable(image, "it was just removed"))?;
                if !may_log_in {
                    self.note_public(image, &pulled);
                }
                Ok(pulled)
            }
            Err(EngineError::Refused { message, .. }) => Err(unavailable(
                image,
                format!(
                    "pulling it failed ({message}); check its name, and for a private registry \
                     give the service --registry-auth-file{grant}"
                ),
            )),
            Err(error) => Err(error.into()),
        }
    }

    /// The file is read for each pull, so a rotated password needs no restart.
    pub(super) async fn credentials(
        &self,
        image: &str,
    ) -> anyhow::Result<Option<DockerCredentials>> {
        let Some(path) = &self.settings.registry_auth_file else { return Ok(None) };
        credentials_in(&tokio::fs::read_to_string(path).await?, &Repository::of(image).registry)
    }
}

/// Reads the format of `~/.docker/config.json` and of Kubernetes' pull secrets.
fn credentials_in(config: &str, registry: &str) -> anyhow::Result<Option<DockerCredentials>> {
    #[derive(serde::Deserialize)]
    struct Config {
        auths: BTreeMap<String, DockerCredentials>,
    }
    // The parser's own message may quote a password, and this one reaches clients.
    let config: Config =
        serde_json::from_str(config.trim_start_matches('\u{feff}')).map_err(|error| {
            anyhow::anyhow!(
                "expected Docker's config.json in UTF-8, with `auths` (line {})",
                error.line()
            )
        })?;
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
        let (user, password) = pair.context("`auth` is not USER:PASSWORD in base64")?;
        (found.username, found.password) = (Some(user.into()), Some(password.into()));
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
        let found = credentials_in(CONFIG, &Repository::of(image).registry).unwrap()?;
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
    fn a_bad_file_is_not_quoted() {
        let error = credentials_in(r#"{"auths": {"a.test": "secret"}}"#, "a.test").unwrap_err();
        assert!(!format!("{error:#}").contains("secret"), "{error:#}");
    }
}
