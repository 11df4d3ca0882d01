//! `/v1/vaults/{vault_id}/credentials`.

use std::collections::BTreeMap;

use axum::Json;
use axum::routing::{get, post};
use berth_api::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ListQuery, Nothing, auth};
use crate::edge::managed::extract::{Body, Call, Path, Query, RequestId};
use crate::edge::managed::values::{self, MetadataPatch};
use crate::edge::managed::{Reply, Routes, list};
use crate::service::credentials;

/// A vault's id and a credential's.
type Ids = Path<(String, String)>;

pub fn routes() -> Routes {
    const ONE: &str = "/vaults/{vault_id}/credentials/{credential_id}";
    Routes::new()
        .route("/vaults/{vault_id}/credentials", post(create).get(list))
        .route(ONE, get(retrieve).post(update).delete(delete))
        .route(&format!("{ONE}/archive"), post(archive))
        .route(&format!("{ONE}/mcp_oauth_validate"), post(validate))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    auth: auth::Create,
    display_name: Option<String>,
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    auth: Option<auth::Update>,
    display_name: Option<String>,
    #[serde(default)]
    metadata: MetadataPatch,
}

async fn create(
    Call { service, caller }: Call,
    Path(vault_id): Path<String>,
    RequestId(id): RequestId,
    Body(body): Body<Create>,
) -> Reply {
    let is_static = matches!(body.auth, auth::Create::StaticBearer { .. });
    let request = CreateCredentialRequest {
        vault_id,
        credential_id: format!("vcrd_{id}"),
        display_name: body.display_name.unwrap_or_default(),
        labels: body.metadata.unwrap_or_default(),
        kind: Some(body.auth.parse()?),
    };
    let created = credentials::create(&service, caller, request).await;
    reply(created.map_err(|error| auth::rename_field(error, is_static))?.credential)
}

async fn retrieve(call: Call, Path((vault_id, credential_id)): Ids) -> Reply {
    let request = GetCredentialRequest { vault_id, credential_id };
    reply(call.run(credentials::get, request).await?.credential)
}

async fn update(
    call: Call,
    Path((vault_id, credential_id)): Ids,
    Body(body): Body<Update>,
) -> Reply {
    let is_static = matches!(body.auth, Some(auth::Update::StaticBearer { .. }));
    let mut change = None;
    if let Some(auth) = body.auth {
        let (vault_id, credential_id) = (vault_id.clone(), credential_id.clone());
        let current = call.run(credentials::get, GetCredentialRequest { vault_id, credential_id });
        change = Some(auth.parse(&current.await?.credential.unwrap_or_default())?);
    }
    let (labels, remove_labels) = body.metadata.split();
    let display_name = body.display_name;
    let request = UpdateCredentialRequest {
        vault_id,
        credential_id,
        display_name,
        labels,
        remove_labels,
        change,
    };
    let updated = credentials::update(&call.service, call.caller, request).await;
    reply(updated.map_err(|error| auth::rename_field(error, is_static))?.credential)
}

async fn list(call: Call, Path(vault_id): Path<String>, Query(query): Query<ListQuery>) -> Reply {
    let request = ListCredentialsRequest {
        vault_id,
        page_size: query.page_size()?,
        page_token: query.page,
        include_archived: query.include_archived,
    };
    let page = call.run(credentials::list, request).await?;
    Ok(list::page(page.credentials.iter().map(render), page.next_page_token))
}

async fn archive(call: Call, Path((vault_id, credential_id)): Ids, _: Body<Nothing>) -> Reply {
    let request = ArchiveCredentialRequest { vault_id, credential_id };
    reply(call.run(credentials::archive, request).await?.credential)
}

async fn delete(call: Call, Path((vault_id, id)): Ids) -> Reply {
    let request = DeleteCredentialRequest { vault_id, credential_id: id.clone() };
    call.run(credentials::delete, request).await?;
    Ok(Json(json!({ "type": "vault_credential_deleted", "id": id, "vault_credential_id": id })))
}

async fn validate(call: Call, Path((vault_id, credential_id)): Ids, _: Body<Nothing>) -> Reply {
    let request = ValidateCredentialRequest { vault_id, credential_id };
    let report = call.run(credentials::validate, request.clone()).await?;
    let status = match report.validity() {
        CredentialValidity::Valid => "valid",
        CredentialValidity::Invalid => "invalid",
        CredentialValidity::Unknown | CredentialValidity::Unspecified => "unknown",
    };
    let refresh = match report.refresh_result() {
        RefreshResult::Unspecified => None,
        RefreshResult::Succeeded => Some("succeeded"),
        RefreshResult::Failed => Some("failed"),
        RefreshResult::Unreachable => Some("connect_error"),
        RefreshResult::NoRefreshToken => Some("no_refresh_token"),
    };
    let (of_server, of_refresh) = (&report.server_response, &report.refresh_response);
    Ok(Json(json!({
        "type": "vault_credential_validation",
        "vault_id": request.vault_id,
        "credential_id": request.credential_id,
        "status": status,
        "validated_at": values::time(report.validate_time),
        "has_refresh_token": report.has_refresh_token,
        "mcp_probe": values::non_empty(&report.failed_method).map(|method| {
            json!({ "method": method, "http_response": of_server.as_ref().map(render_response) })
        }),
        "refresh": refresh.map(|status| {
            json!({ "status": status, "http_response": of_refresh.as_ref().map(render_response) })
        }),
        // Berth's own, since a forbidden address has no HTTP response to explain it.
        "error": values::non_empty(&report.error),
    })))
}

fn render_response(response: &FailedResponse) -> Value {
    json!({
        "status_code": response.status,
        "content_type": response.content_type,
        "body": response.body,
        "body_truncated": response.body_truncated,
    })
}

fn reply(credential: Option<Credential>) -> Reply {
    Ok(Json(render(&credential.unwrap_or_default())))
}

fn render(credential: &Credential) -> Value {
    json!({
        "type": "vault_credential",
        "id": credential.credential_id,
        "vault_id": credential.vault_id,
        "display_name": values::non_empty(&credential.display_name),
        "metadata": credential.labels,
        "auth": credential.kind.as_ref().map(auth::render),
        "created_at": values::time(credential.create_time),
        "updated_at": values::time(credential.update_time),
        "archived_at": values::time(credential.archive_time),
    })
}
