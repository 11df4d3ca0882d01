//! Gets tokens for Vertex from Google's application default credentials.

use std::time::Instant;

use google_cloud_auth::credentials::{AccessTokenCredentials, Builder};
use google_cloud_auth::errors::CredentialsError;

use super::cache::Cache;
use super::{FetchError, Kind, causes, with_timeout};

pub(super) const ADVICE: &str = "Run `gcloud auth application-default login`, set \
    GOOGLE_APPLICATION_CREDENTIALS, or give the machine a service account.";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

#[derive(Default)]
pub(super) struct Google {
    /// These keep their own token, and replace it in the background before it expires.
    pub cache: Cache<AccessTokenCredentials>,
}

impl Google {
    pub async fn token(&self) -> Result<String, FetchError> {
        let load = async {
            let credentials = Builder::default().with_scopes([SCOPE]);
            let credentials = credentials.build_access_token_credentials();
            Ok((credentials.map_err(|error| FetchError::new(Kind::Refused, &error))?, None))
        };
        let credentials = self.cache.get(load).await?;
        let loaded = Instant::now();
        let token = with_timeout(async { credentials.access_token().await.map_err(failure) });
        // They would repeat a refusal for ever, even after a new login.
        token.await.map(|token| token.token).inspect_err(|_| self.cache.refused(loaded))
    }
}

fn failure(error: CredentialsError) -> FetchError {
    let mut http_errors = causes(&error).filter_map(|it| it.downcast_ref::<reqwest::Error>());
    let kind = if !error.is_transient() {
        Kind::Refused
    } else if http_errors.any(|error| error.status().is_none()) {
        Kind::NotFound
    } else {
        Kind::Outage
    };
    // The outer errors say only whether to try again.
    let innermost = causes(&error).filter(|it| it.is::<CredentialsError>()).last();
    FetchError::new(kind, innermost.unwrap_or(&error))
}
