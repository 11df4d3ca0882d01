//! One local server that plays every cloud and its token service, in front of the scripted model.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use berth_tests::model::{Model, Reply};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

pub const HOUR: Duration = Duration::from_secs(3600);
/// Every token starts with this.
pub const TOKEN: &str = "cloud-token-";
/// A key that never expires.
pub const KEY: &str = "cloud-key-4be1";
pub const AWS_SECRET: &str = "aws-secret-77c0";
pub const CREDENTIAL_HEADERS: [&str; 4] =
    ["x-amz-security-token", "authorization", "api-key", "x-api-key"];

pub struct StandIn {
    pub address: SocketAddr,
    pub home: TempDir,
    shared: Arc<Shared>,
}

struct Shared {
    model: Model,
    clouds: Mutex<Clouds>,
}

#[derive(Default)]
pub struct Clouds {
    /// Part of each token, so that changing it makes new ones.
    pub generation: u32,
    pub token_life: Duration,
    /// What the token services answer in place of a token.
    pub token_status: Option<StatusCode>,
    pub token_requests: usize,
    pub expiries: HashMap<String, SystemTime>,
    pub is_forbidden: bool,
    pub refusals: usize,
    pub accepted: Vec<Call>,
}

pub struct Call {
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl StandIn {
    pub async fn start(token_life: Duration) -> Self {
        berth_shared::install_crypto_provider();
        let model = Model::start(|_| Reply::text("Here")).await;
        let clouds = Mutex::new(Clouds { token_life, ..Default::default() });
        let shared = Arc::new(Shared { model, clouds });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let router = Router::new().fallback(answer).with_state(shared.clone());
        tokio::spawn(async { axum::serve(listener, router).await });
        Self { address, home: TempDir::new().unwrap(), shared }
    }

    pub fn clouds(&self) -> MutexGuard<'_, Clouds> {
        self.shared.clouds.lock()
    }

    /// Points every cloud and every chain here. So does the proxy, so that nothing can leave.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let here = |path| format!("http://{}{path}", self.address);
        vec![
            ("HOME", self.home.path().display().to_string()),
            ("HTTP_PROXY", here("")),
            ("HTTPS_PROXY", here("")),
            ("NO_PROXY", "127.0.0.1".into()),
            ("ANTHROPIC_BEDROCK_MANTLE_BASE_URL", here("/anthropic")),
            ("AWS_REGION", "eu-west-1".into()),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", here("/aws/token")),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("ANTHROPIC_VERTEX_BASE_URL", here("/v1")),
            ("ANTHROPIC_VERTEX_PROJECT_ID", "shop".into()),
            ("CLOUD_ML_REGION", "us-east5".into()),
            ("GCE_METADATA_HOST", self.address.to_string()),
            ("GCE_METADATA_IP", self.address.to_string()),
            ("ANTHROPIC_FOUNDRY_BASE_URL", here("/foundry/anthropic")),
            ("AZURE_OPENAI_ENDPOINT", here("/")),
            ("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential".into()),
            ("IDENTITY_ENDPOINT", here("/entra/token")),
            ("IDENTITY_HEADER", "identity-secret".into()),
        ]
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let google = [("metadata-flavor", "Google")];
    match uri.path() {
        _ if uri.host().is_some() => StatusCode::BAD_GATEWAY.into_response(),
        path if path.ends_with("/token") => {
            (google, shared.clouds.lock().issue(&uri)).into_response()
        }
        _ if method == Method::POST => {
            shared.call(Call { uri: uri.to_string(), headers, body }).await
        }
        path if path.contains("/service-accounts/") => {
            (google, Json(json!({ "email": "berth@shop.test", "scopes": [] }))).into_response()
        }
        "/" | "/computeMetadata/v1/project/project-id" => (google, "shop").into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

impl Clouds {
    fn issue(&mut self, uri: &Uri) -> Response {
        self.token_requests += 1;
        if let Some(status) = self.token_status {
            return (status, Json(json!({ "error": "no" }))).into_response();
        }
        let service = uri.path().split('/').nth(1).unwrap();
        // The resource is part of the token, so that two clients agree only if they ask for one.
        let mut query = uri.query().unwrap_or_default().split('&');
        let resource = query.find_map(|pair| pair.strip_prefix("resource=")).unwrap_or_default();
        let resource = resource.replace("%3A", ":").replace("%2F", "/");
        let token = format!("{TOKEN}{service}{resource}-{}", self.generation);
        let expiry = SystemTime::now() + self.token_life;
        self.expiries.insert(token.clone(), expiry);
        let seconds = expiry.duration_since(UNIX_EPOCH).unwrap().as_secs();
        let body = match service {
            "aws" => json!({
                "AccessKeyId": format!("ID{}", self.generation), "SecretAccessKey": AWS_SECRET,
                "Token": token,
                "Expiration": prost_types::Timestamp { seconds: seconds as i64, nanos: 0 }.to_string(),
            }),
            _ => json!({
                "access_token": token, "token_type": "Bearer", "resource": resource,
                "expires_in": self.token_life.as_secs(), "expires_on": seconds.to_string(),
            }),
        };
        Json(body).into_response()
    }
}

impl Shared {
    async fn call(&self, call: Call) -> Response {
        let sent = CREDENTIAL_HEADERS.iter().find_map(|name| call.headers.get(*name));
        let sent = sent.map_or("", |value| value.to_str().unwrap().trim_start_matches("Bearer "));
        let mut body: Value = serde_json::from_slice(&call.body).unwrap();
        let path = if call.uri.contains("/responses") { "responses" } else { "messages" };
        {
            let mut clouds = self.clouds.lock();
            let is_current = clouds.expiries.get(sent).is_some_and(|it| SystemTime::now() < *it);
            if clouds.is_forbidden || !(is_current || sent == KEY) {
                clouds.refusals += 1;
                let error = json!({ "error": { "message": format!("{sent} is not welcome") } });
                return (StatusCode::FORBIDDEN, Json(error)).into_response();
            }
            clouds.accepted.push(call);
        }

        body["model"] = "scripted".into();
        body.as_object_mut().unwrap().remove("anthropic_version");
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let post = client.post(format!("http://{}/v1/{path}", self.model.address()));
        let post = post.bearer_auth(Model::KEY).header("anthropic-version", "2023-06-01");
        let reply = post.json(&body).send().await.unwrap().error_for_status().unwrap();
        ([("content-type", "text/event-stream")], reply.bytes().await.unwrap()).into_response()
    }
}
