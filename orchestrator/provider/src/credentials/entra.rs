//! Gets Microsoft Entra tokens for Foundry and Azure OpenAI.
//!
//! Azure's Rust crate has each source of credentials, but not the chain of them that its other SDKs
//! call `DefaultAzureCredential`. This follows that chain's order.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use azure_core::credentials::{AccessToken, TokenCredential};
use azure_core::http::{ClientOptions, RetryOptions, Transport};
use azure_identity::{
    ClientSecretCredential, ClientSecretCredentialOptions, DeveloperToolsCredential,
    ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
    WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};
use tokio::net::TcpStream;

use super::cache::Cache;
use super::{FetchError, Kind, causes};
use crate::config::Variables;

pub(super) const ADVICE: &str = "Set the provider's key, run `az login`, set AZURE_TENANT_ID, \
    AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or give the machine a managed identity.";
const SCOPE: &str = "https://ai.azure.com/.default";
const METADATA_SERVICE: &str = "169.254.169.254:80";
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Entra {
    source: Result<Source, &'static str>,
    client_id: Option<String>,
    pub cache: Cache<String>,
}

#[derive(Debug, PartialEq)]
enum Source {
    ClientSecret {
        tenant: String,
        secret: String,
    },
    WorkloadIdentity,
    ManagedIdentity,
    DeveloperTools,
    /// No variable says which of the last two this machine has.
    Either,
}

impl Source {
    fn choose(variables: Variables) -> Result<Self, &'static str> {
        let is_set = |name| variables(name).is_some();
        let only = variables("AZURE_TOKEN_CREDENTIALS").unwrap_or_default().to_lowercase();
        let allows = |name: &str| ["", "prod", name].contains(&only.as_str());
        if allows("environmentcredential") {
            if let Some(secret) = variables("AZURE_CLIENT_SECRET") {
                let tenant = variables("AZURE_TENANT_ID").filter(|_| is_set("AZURE_CLIENT_ID"));
                let tenant = tenant
                    .ok_or("AZURE_CLIENT_SECRET needs AZURE_TENANT_ID and AZURE_CLIENT_ID")?;
                return Ok(Self::ClientSecret { tenant, secret });
            }
            // Going on would sign in as someone else.
            if is_set("AZURE_CLIENT_CERTIFICATE_PATH") {
                return Err(
                    "AZURE_CLIENT_CERTIFICATE_PATH is set, and certificates are not supported",
                );
            }
        }
        if allows("workloadidentitycredential") && is_set("AZURE_FEDERATED_TOKEN_FILE") {
            return Ok(Self::WorkloadIdentity);
        }
        match only.as_str() {
            "" if !is_set("IDENTITY_ENDPOINT") => Ok(Self::Either),
            "" | "prod" | "managedidentitycredential" => Ok(Self::ManagedIdentity),
            "dev" | "azureclicredential" | "azuredeveloperclicredential" => {
                Ok(Self::DeveloperTools)
            }
            _ => Err("AZURE_TOKEN_CREDENTIALS names no source that is set up"),
        }
    }
}

impl Entra {
    pub fn new(variables: Variables) -> Self {
        let client_id = variables("AZURE_CLIENT_ID");
        Self { source: Source::choose(variables), client_id, cache: Cache::default() }
    }

    pub async fn token(&self) -> Result<String, FetchError> {
        let fetch = async {
            let AccessToken { token, expires_on } = self.fetch().await?;
            Ok((token.secret().to_owned(), Some(SystemTime::from(expires_on))))
        };
        self.cache.get(Box::pin(fetch)).await
    }

    /// Builds the source each time, so that it reads its files again and has no token of its own.
    async fn fetch(&self) -> Result<AccessToken, FetchError> {
        // The turn retries, where clients can see why it waits.
        let client_options = ClientOptions { retry: RetryOptions::none(), ..Default::default() };
        match self.source.as_ref().map_err(|problem| FetchError::refused(*problem))? {
            Source::ClientSecret { tenant, secret } => {
                let client_id = self.client_id.clone().unwrap_or_default();
                let options = Some(ClientSecretCredentialOptions { client_options });
                ask(ClientSecretCredential::new(tenant, client_id, secret.clone().into(), options))
                    .await
            }
            Source::WorkloadIdentity => {
                let mut options = WorkloadIdentityCredentialOptions::default();
                options.credential_options.client_options = client_options;
                ask(WorkloadIdentityCredential::new(Some(options))).await
            }
            Source::ManagedIdentity => self.managed_identity(client_options).await,
            Source::DeveloperTools => developer_tools().await,
            Source::Either => {
                // Off Azure, the crate would keep trying this address for over a minute.
                let probe =
                    tokio::time::timeout(PROBE_TIMEOUT, TcpStream::connect(METADATA_SERVICE));
                if matches!(probe.await, Ok(Ok(_))) {
                    match self.managed_identity(client_options).await {
                        Err(failure) if failure.kind == Kind::Refused => {}
                        result => return result,
                    }
                }
                developer_tools().await
            }
        }
    }

    async fn managed_identity(
        &self,
        mut options: ClientOptions,
    ) -> Result<AccessToken, FetchError> {
        // The service is local, and a proxy would see the token in the clear.
        let client = reqwest::Client::builder().no_proxy().build();
        let client = client.map_err(|error| FetchError::new(Kind::Refused, &error))?;
        options.transport = Some(Transport::new(Arc::new(client)));
        let options = ManagedIdentityCredentialOptions {
            user_assigned_id: self.client_id.clone().map(UserAssignedId::ClientId),
            client_options: options,
        };
        ask(ManagedIdentityCredential::new(Some(options))).await
    }
}

/// Asks `az`, and then `azd`.
async fn developer_tools() -> Result<AccessToken, FetchError> {
    ask(DeveloperToolsCredential::new(None)).await.map_err(|failure| {
        let is_signed_out = failure.cause.contains("az login");
        if is_signed_out { FetchError::refused(failure.cause) } else { failure }
    })
}

async fn ask(
    source: azure_core::Result<Arc<impl TokenCredential>>,
) -> Result<AccessToken, FetchError> {
    let source = source.map_err(|error| FetchError::new(Kind::Refused, &error))?;
    source.get_token(&[SCOPE], None).await.map_err(|error| {
        let mut errors = causes(&error).filter_map(|it| it.downcast_ref::<azure_core::Error>());
        let status = errors.find_map(azure_core::Error::http_status);
        FetchError::new(status.map_or(Kind::NotFound, |it| Kind::of_status(it.into())), &error)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_the_first_that_is_set_up_and_allowed() {
        let secret = || Some(Source::ClientSecret { tenant: "t".into(), secret: "s".into() });
        let principal = "AZURE_TENANT_ID=t AZURE_CLIENT_ID=c AZURE_CLIENT_SECRET=s";
        for (set, source) in [
            (format!("{principal} AZURE_FEDERATED_TOKEN_FILE=f"), secret()),
            (format!("{principal} AZURE_TOKEN_CREDENTIALS=prod"), secret()),
            (format!("{principal} AZURE_TOKEN_CREDENTIALS=dev"), Some(Source::DeveloperTools)),
            (
                "AZURE_FEDERATED_TOKEN_FILE=f IDENTITY_ENDPOINT=e".into(),
                Some(Source::WorkloadIdentity),
            ),
            ("IDENTITY_ENDPOINT=e".into(), Some(Source::ManagedIdentity)),
            (
                "AZURE_TOKEN_CREDENTIALS=ManagedIdentityCredential".into(),
                Some(Source::ManagedIdentity),
            ),
            (String::new(), Some(Source::Either)),
            ("AZURE_CLIENT_SECRET=s".into(), None),
            ("AZURE_CLIENT_CERTIFICATE_PATH=p".into(), None),
            ("AZURE_TOKEN_CREDENTIALS=EnvironmentCredential".into(), None),
        ] {
            let variables = |name: &str| {
                let mut pairs = set.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
            };
            assert_eq!(Source::choose(&variables).ok(), source, "{set}");
        }
    }
}
