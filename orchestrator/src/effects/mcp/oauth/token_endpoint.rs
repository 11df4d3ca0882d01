//! Exchanges a refresh token for new tokens (RFC 6749, section 6).
//!
//! The answer is read leniently, since rejecting it would lose a refresh token that has already
//! replaced the old one. No error quotes the answer's text, which could hold a token.

use std::time::Duration;

use berth_api::v1::{FailedResponse, GrantCredentials};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::Value;
use url::form_urlencoded;

use super::capture::{MAX_BODY_BYTES, capture};
use super::refresh::not_refreshed;
use super::{GrantError, RefreshError};

const TIMEOUT: Duration = Duration::from_secs(30);
const ERROR_FIELDS: [&str; 3] = ["error", "error_description", "error_uri"];
/// The codes that RFC 6749 and RFC 8707 define, other than `invalid_grant`.
const ERROR_CODES: [&str; 8] = [
    "invalid_client",
    "invalid_request",
    "invalid_scope",
    "invalid_target",
    "server_error",
    "temporarily_unavailable",
    "unauthorized_client",
    "unsupported_grant_type",
];

pub async fn refresh(
    client: &Client,
    old: &GrantCredentials,
    server_url: &str,
) -> Result<GrantCredentials, RefreshError> {
    let response = request(client, old, server_url).send().await.map_err(failed)?;
    let status = response.status();
    let answer = capture(response).await.map_err(failed)?;
    let new = if answer.body_truncated {
        Err(not_refreshed(format!("the token endpoint sent over {} KiB", MAX_BODY_BYTES >> 10)))
    } else {
        read_answer(old, status, answer.body.as_bytes())
    };
    new.map_err(|error| RefreshError { error, response: Some(only_the_error(answer)) })
}

/// Any other part of the body may be a new token, which no mask knows.
fn only_the_error(mut answer: FailedResponse) -> FailedResponse {
    let mut fields: serde_json::Map<_, _> = serde_json::from_str(&answer.body).unwrap_or_default();
    let count = fields.len();
    fields.retain(|name, _| ERROR_FIELDS.contains(&name.as_str()));
    answer.body_truncated |= fields.len() < count || (count == 0 && !answer.body.is_empty());
    answer.body = if fields.is_empty() { String::new() } else { Value::from(fields).to_string() };
    answer
}

fn request(client: &Client, old: &GrantCredentials, server_url: &str) -> RequestBuilder {
    let mut request = client.post(&old.token_url).timeout(TIMEOUT);
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "refresh_token");
    form.append_pair("refresh_token", &old.refresh_token);
    form.append_pair("resource", if old.resource.is_empty() { server_url } else { &old.resource });
    if !old.scope.is_empty() {
        form.append_pair("scope", &old.scope);
    }
    if old.client_secret.is_empty() {
        form.append_pair("client_id", &old.client_id);
    } else if old.client_secret_in_body {
        form.append_pair("client_id", &old.client_id);
        form.append_pair("client_secret", &old.client_secret);
    } else {
        let encode =
            |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        request = request.basic_auth(encode(&old.client_id), Some(encode(&old.client_secret)));
    }
    request
        .header(ACCEPT, "application/json")
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.finish())
}

fn read_answer(
    old: &GrantCredentials,
    status: StatusCode,
    body: &[u8],
) -> Result<GrantCredentials, GrantError> {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let text = |name: &str| answer[name].as_str().filter(|text| !text.is_empty());
    if status.is_success()
        && let Some(access_token) = text("access_token")
    {
        let seconds = answer["expires_in"].as_f64().or_else(|| text("expires_in")?.parse().ok());
        let lifetime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        return Ok(GrantCredentials {
            access_token: access_token.into(),
            refresh_token: text("refresh_token").unwrap_or(&old.refresh_token).into(),
            expires_in: lifetime.map(berth_shared::duration::to_proto),
            ..old.clone()
        });
    }
    let is_temporary = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
    Err(match text("error") {
        Some("invalid_grant") if !is_temporary => GrantError::Revoked,
        Some(code) if ERROR_CODES.contains(&code) => {
            not_refreshed(format!("the token endpoint answered {code}"))
        }
        _ => not_refreshed(format!("the token endpoint answered {status}, with no token")),
    })
}

fn failed(error: reqwest::Error) -> GrantError {
    let error = error.without_url();
    let cause = anyhow::Chain::new(&error).last().unwrap_or(&error);
    not_refreshed(format!("the request to the token endpoint failed: {cause}"))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    fn old() -> GrantCredentials {
        GrantCredentials {
            access_token: "a1".into(),
            refresh_token: "r&1".into(),
            token_url: "https://login.test/token".into(),
            client_id: "c:d".into(),
            ..Default::default()
        }
    }

    fn read(status: u16, body: &str) -> Result<GrantCredentials, GrantError> {
        read_answer(&old(), StatusCode::from_u16(status).unwrap(), body.as_bytes())
    }

    #[test]
    fn the_client_authenticates_in_one_way_and_every_value_is_encoded() {
        berth_shared::install_crypto_provider();
        let sent = |credentials: GrantCredentials| {
            let request = request(&Client::new(), &credentials, "s:/").build().unwrap();
            let body = String::from_utf8_lossy(request.body().unwrap().as_bytes().unwrap());
            let header = request.headers().get("authorization");
            let rest = body.strip_prefix("grant_type=refresh_token&refresh_token=r%261&").unwrap();
            (rest.to_owned(), header.map(|it| it.to_str().unwrap().to_owned()))
        };
        assert_eq!(sent(old()), ("resource=s%3A%2F&client_id=c%3Ad".into(), None));
        let secret = GrantCredentials { client_secret: "+=".into(), resource: "r".into(), ..old() };
        let basic = format!("Basic {}", BASE64_STANDARD.encode("c%3Ad:%2B%3D"));
        assert_eq!(sent(secret.clone()), ("resource=r".into(), Some(basic)));
        let in_body = sent(GrantCredentials { client_secret_in_body: true, ..secret });
        assert_eq!(in_body, ("resource=r&client_id=c%3Ad&client_secret=%2B%3D".into(), None));
    }

    #[test]
    fn any_answer_with_an_access_token_is_kept() {
        for (rest, refresh_token, seconds) in [
            (r#""refresh_token":"r2","expires_in":60"#, "r2", Some(60)),
            (r#""refresh_token":"","expires_in":"60""#, "r&1", Some(60)),
            (r#""refresh_token":null,"expires_in":60.5"#, "r&1", Some(60)),
            (r#""refresh_token":"r2","expires_in":-1"#, "r2", None),
            (r#""refresh_token":"r2","expires_in":1e300"#, "r2", None),
            (r#""expires_in":"NaN","scope":[]"#, "r&1", None),
        ] {
            let new = read(200, &format!(r#"{{"access_token":"a2",{rest}}}"#)).unwrap();
            assert_eq!((&*new.access_token, &*new.refresh_token), ("a2", refresh_token), "{rest}");
            assert_eq!(new.expires_in.map(|it| it.seconds), seconds, "{rest}");
        }
    }

    #[test]
    fn only_invalid_grant_ends_a_grant_and_no_error_quotes_the_answer() {
        for status in [200, 400, 401] {
            assert_eq!(read(status, r#"{"error":"invalid_grant"}"#), Err(GrantError::Revoked));
        }
        for (status, body, cause) in [
            (503, r#"{"error":"invalid_grant"}"#, "503"),
            (401, r#"{"error":"invalid_client","error_description":"r&1"}"#, "invalid_client"),
            (400, r#"{"error":"r&1","access_token":"r&1"}"#, "400"),
            (200, "<html>r&1", "no token"),
            (200, "[]", "no token"),
        ] {
            let Err(GrantError::NotRefreshed(text)) = read(status, body) else { panic!("{body}") };
            assert!(text.contains(cause) && !text.contains("r&1"), "{text}");
        }
    }
}
