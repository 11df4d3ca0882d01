//! Pulls a missing image, with the operator's credentials for its registry.

use std::collections::BTreeMap;

use anyhow::Context;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use berth_api::sandbox::v1::prepare_image_response::Update;
use bollard::auth::DockerCredentials;

use super::{ImageError, Images, Progress, unavailable};
use crate::engine::{EngineError, Image};

const DOCKER_HUB: &str = "docker.io";

impl Images {
    #[tracing::instrument(name = "pull image", skip(self, progress))]
    pub(super) async fn pull(&self, image: &str, progress: &Progress) -> Result<Image, ImageError> {
        let reference = with_tag(image);
        if reference == "berth-base:latest" {
            return Err(unavailable(image, "make it with `berth-sandbox build-image`"));
        }
        if !self.settings.may_pull {
            return Err(unavailable(image, "pull or build it there, since --pull is `never`"));
        }
        let credentials = self.credentials(image).await.map_err(|error| {
            unavailable(image, format!("--registry-auth-file cannot be used: {error:#}"))
        })?;
        let _ = progress.send(Update::Step("pull".into()));
        let report = |status| drop(progress.send(Update::Log(status)));
        match self.engine.pull(&reference, credentials, report).await {
            Ok(()) => {
                self.engine.image(image).await?.ok_or(unavailable(image, "it was just removed"))
            }
            Err(EngineError::Refused { message, .. }) => Err(unavailable(
                image,
                format!(
                    "pulling it failed ({message}); check its name, and for a private registry \
                     give the service --registry-auth-file"
                ),
            )),
            Err(error) => Err(error.into()),
        }
    }

    /// The file is read for each pull, so a rotated password needs no restart.
    async fn credentials(&self, image: &str) -> anyhow::Result<Option<DockerCredentials>> {
        let Some(path) = &self.settings.registry_auth_file else { return Ok(None) };
        credentials_in(&tokio::fs::read_to_string(path).await?, registry_of(image))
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
        registry_of(&format!("{address}/")) == registry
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

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("index.docker.io" | "registry-1.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

fn with_tag(image: &str) -> String {
    let last = image.rsplit('/').next().unwrap_or(image);
    if last.contains([':', '@']) { image.into() } else { format!("{image}:latest") }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "\u{feff}{\"auths\": {\r\n\
        \"https://index.docker.io/v1/\": {\"auth\": \"aHViOmE6Yg==\"},\r\n\
        \"registry.test:5000\": {\"username\": \"me\", \"password\": \"secret\"}}}";

    fn login(image: &str) -> Option<(String, String)> {
        let found = credentials_in(CONFIG, registry_of(image)).unwrap()?;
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

    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(with_tag("registry.test:5000/tool"), "registry.test:5000/tool:latest");
        assert_eq!(with_tag("tool:1"), "tool:1");
        assert_eq!(with_tag("tool@sha256:00"), "tool@sha256:00");
    }
}
