//! A credential's `auth`. `static_bearer` and `mcp_oauth` are grants, and `environment_variable` is
//! a secret that is bound to hosts.

use berth_api::v1::create_credential_request::Kind as NewKind;
use berth_api::v1::credential::Kind;
use berth_api::v1::grant_change::Expiration;
use berth_api::v1::update_credential_request::Change;
use berth_api::v1::*;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::edge::managed::{ApiError, Result, values};
use crate::service::Error;

const CLIENT_SECRET: &str = "auth.refresh.token_endpoint_auth.client_secret";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Create {
    StaticBearer {
        mcp_server_url: String,
        token: String,
    },
    McpOauth {
        mcp_server_url: String,
        access_token: String,
        expires_at: Option<Timestamp>,
        refresh: Option<Refresh>,
    },
    EnvironmentVariable {
        secret_name: String,
        secret_value: String,
        networking: Networking,
        injection_location: Option<InjectionLocation>,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Update {
    StaticBearer {
        token: Option<String>,
    },
    McpOauth {
        access_token: Option<String>,
        #[serde(default, deserialize_with = "values::nullable")]
        expires_at: Option<Option<Timestamp>>,
        refresh: Option<RefreshUpdate>,
    },
    EnvironmentVariable {
        secret_value: Option<String>,
        networking: Option<Networking>,
        injection_location: Option<InjectionLocation>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    client_id: String,
    refresh_token: String,
    token_endpoint: String,
    token_endpoint_auth: ClientAuth,
    resource: Option<String>,
    scope: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum ClientAuth {
    None {},
    ClientSecretBasic { client_secret: String },
    ClientSecretPost { client_secret: String },
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RefreshUpdate {
    refresh_token: Option<String>,
    scope: Option<String>,
    token_endpoint_auth: Option<ClientAuthUpdate>,
}

/// The credential keeps its way of sending the secret, whichever type this has.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum ClientAuthUpdate {
    #[serde(alias = "client_secret_post")]
    ClientSecretBasic { client_secret: Option<String> },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Networking {
    Unrestricted {},
    Limited { allowed_hosts: Vec<String> },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InjectionLocation {
    body: Option<bool>,
    header: Option<bool>,
}

impl Create {
    pub fn parse(self) -> Result<NewKind> {
        Ok(match self {
            Self::StaticBearer { mcp_server_url, token } => NewKind::Grant(NewGrant {
                server_url: mcp_server_url,
                credentials: Some(GrantCredentials {
                    access_token: token,
                    static_token: true,
                    ..Default::default()
                }),
                expire_time: None,
            }),
            Self::McpOauth { mcp_server_url, access_token, expires_at, refresh } => {
                let refresh = refresh.map(Refresh::parse).transpose()?.unwrap_or_default();
                NewKind::Grant(NewGrant {
                    server_url: mcp_server_url,
                    credentials: Some(GrantCredentials { access_token, ..refresh }),
                    expire_time: expires_at.map(values::timestamp),
                })
            }
            Self::EnvironmentVariable {
                secret_name,
                secret_value,
                networking,
                injection_location,
            } => {
                check_location(injection_location)?;
                let hosts = networking.hosts()?;
                NewKind::Secret(NewSecret { name: secret_name, value: secret_value, hosts })
            }
        })
    }
}

impl Update {
    pub fn parse(self, current: &Credential) -> Result<Change> {
        let (name, change) = match self {
            Self::StaticBearer { token } => {
                let change = GrantChange { access_token: token, ..Default::default() };
                ("static_bearer", Change::Grant(change))
            }
            Self::McpOauth { access_token, expires_at, refresh } => {
                let RefreshUpdate { refresh_token, scope, token_endpoint_auth } =
                    refresh.unwrap_or_default();
                let client_secret = token_endpoint_auth.and_then(
                    |ClientAuthUpdate::ClientSecretBasic { client_secret }| client_secret,
                );
                let expiration = expires_at.map(|time| match time {
                    Some(time) => Expiration::ExpireTime(values::timestamp(time)),
                    None => Expiration::ClearExpireTime(true),
                });
                let change =
                    GrantChange { access_token, refresh_token, scope, client_secret, expiration };
                ("mcp_oauth", Change::Grant(change))
            }
            Self::EnvironmentVariable { secret_value, networking, injection_location } => {
                check_location(injection_location)?;
                let hosts = networking.map(Networking::hosts).transpose()?.unwrap_or_default();
                (
                    "environment_variable",
                    Change::Secret(SecretChange { value: secret_value, hosts }),
                )
            }
        };
        let current = current.kind.as_ref().map_or(name, type_name);
        if name != current {
            let problem = format!("is {name}, but the credential's is {current} and cannot change");
            return Err(ApiError::invalid("auth.type", problem));
        }
        Ok(change)
    }
}

impl Refresh {
    fn parse(self) -> Result<GrantCredentials> {
        let (client_secret, client_secret_in_body) = match self.token_endpoint_auth {
            ClientAuth::None {} => (None, false),
            ClientAuth::ClientSecretBasic { client_secret } => (Some(client_secret), false),
            ClientAuth::ClientSecretPost { client_secret } => (Some(client_secret), true),
        };
        // The service would take an empty one of these for none.
        if client_secret.as_deref() == Some("") {
            return Err(ApiError::invalid(CLIENT_SECRET, "is empty"));
        }
        if self.refresh_token.is_empty() {
            return Err(ApiError::invalid("auth.refresh.refresh_token", "is empty"));
        }
        Ok(GrantCredentials {
            refresh_token: self.refresh_token,
            token_url: self.token_endpoint,
            client_id: self.client_id,
            client_secret: client_secret.unwrap_or_default(),
            client_secret_in_body,
            resource: self.resource.unwrap_or_default(),
            scope: self.scope.unwrap_or_default(),
            ..Default::default()
        })
    }
}

impl Networking {
    fn hosts(self) -> Result<Vec<String>> {
        match self {
            Self::Unrestricted {} => Err(ApiError::unsupported(
                "auth.networking of type unrestricted, which lets the agent send the secret anywhere,",
            )),
            Self::Limited { allowed_hosts } if allowed_hosts.is_empty() => Err(ApiError::invalid(
                "auth.networking.allowed_hosts",
                "is empty; list the hosts that may receive the secret",
            )),
            Self::Limited { allowed_hosts } => Ok(allowed_hosts),
        }
    }
}

fn check_location(location: Option<InjectionLocation>) -> Result<()> {
    match location {
        Some(InjectionLocation { body: Some(true), .. }) => {
            Err(ApiError::unsupported("auth.injection_location.body"))
        }
        Some(InjectionLocation { header: Some(false), .. }) => Err(ApiError::invalid(
            "auth.injection_location.header",
            "must be true, since headers are the only place for the secret",
        )),
        _ => Ok(()),
    }
}

/// Gives the field that an error names its name in this API.
pub fn rename_field(error: Error, is_static: bool) -> ApiError {
    let Error::Invalid(invalid) = error else { return error.into() };
    let Some(("secret" | "grant", path)) = invalid.field.split_once('.') else {
        return invalid.into();
    };
    let path = path.trim_start_matches("credentials.");
    let (name, index) = path.split_at(path.find('[').unwrap_or(path.len()));
    let field = match name {
        "name" => "auth.secret_name".into(),
        "value" => "auth.secret_value".into(),
        "hosts" => format!("auth.networking.allowed_hosts{index}"),
        "server_url" => "auth.mcp_server_url".into(),
        "access_token" if is_static => "auth.token".into(),
        "access_token" => "auth.access_token".into(),
        "expire_time" => "auth.expires_at".into(),
        "token_url" => "auth.refresh.token_endpoint".into(),
        "client_secret" => CLIENT_SECRET.into(),
        other => format!("auth.refresh.{other}"),
    };
    ApiError::invalid(field, invalid.problem)
}

fn type_name(kind: &Kind) -> &'static str {
    match kind {
        Kind::Secret(_) => "environment_variable",
        Kind::Grant(grant) if grant.static_token => "static_bearer",
        Kind::Grant(_) => "mcp_oauth",
    }
}

pub fn render(kind: &Kind) -> Value {
    let name = type_name(kind);
    match kind {
        Kind::Secret(secret) => json!({
            "type": name,
            "secret_name": secret.name,
            "networking": { "type": "limited", "allowed_hosts": secret.hosts },
            "injection_location": { "header": true, "body": false },
        }),
        Kind::Grant(grant) if grant.static_token => {
            json!({ "type": name, "mcp_server_url": grant.server_url })
        }
        Kind::Grant(grant) => json!({
            "type": name,
            "mcp_server_url": grant.server_url,
            "expires_at": values::time(grant.expire_time),
            "refresh": grant.refresh.as_ref().map(render_refresh),
        }),
    }
}

fn render_refresh(refresh: &RefreshSettings) -> Value {
    let auth = match (refresh.has_client_secret, refresh.client_secret_in_body) {
        (false, _) => "none",
        (true, false) => "client_secret_basic",
        (true, true) => "client_secret_post",
    };
    json!({
        "client_id": refresh.client_id,
        "token_endpoint": refresh.token_url,
        "token_endpoint_auth": { "type": auth },
        "resource": values::non_empty(&refresh.resource),
        "scope": values::non_empty(&refresh.scope),
    })
}
