//! Operations on webhooks and their deliveries. Only the request that made a signing secret, or a
//! repeat of it, returns that secret.

use std::time::Duration;

use berth_api::v1::*;
use berth_machine::Time;

use super::checks::{self, Checked};
use super::error::invalid;
use super::idempotency::RequestId;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service};
use crate::clock;
use crate::ids::{self, Tenant, WebhookId};
use crate::secrets::SigningSecret;
use crate::store::webhooks::{EventType, StoredWebhook};

const MAX_URL_BYTES: usize = 2 << 10;
const MAX_DESCRIPTION_BYTES: usize = 1 << 10;
const DEFAULT_OVERLAP: Duration = Duration::from_secs(24 * 3_600);
const MAX_OVERLAP: Duration = Duration::from_secs(7 * 24 * 3_600);

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateWebhookRequest,
) -> Result<CreateWebhookResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let CreateWebhookRequest { webhook_id, url, event_types, description, request_id } = request;
    checks::id("webhook_id", &webhook_id)?;
    let request_id = RequestId::parse(&request_id)?.scoped("create");
    if event_types.is_empty() {
        return Err(invalid("event_types", format!("is empty; {}", choices())).into());
    }
    let event_types = parse_event_types(&event_types)?;
    checks::line("description", &description, MAX_DESCRIPTION_BYTES)?;
    check_url(service, &url).await?;

    let (id, now) = (WebhookId::from(ids::generate()), clock::now());
    let webhook = StoredWebhook {
        secret: SigningSecret::generate().seal(&service.keyring, &id),
        id,
        tenant,
        name: webhook_id,
        url: url.clone(),
        event_types: event_types.clone(),
        description,
        paused: false,
        create_time: now,
        update_time: now,
        secret_request_id: request_id.clone(),
        previous_secret: Vec::new(),
        previous_secret_until: Time(0),
    };
    let stored = service.store.webhooks().create(webhook).await?;
    if stored.secret_request_id != request_id {
        return Err(Error::WebhookExists(stored.name));
    }
    if stored.url != url || stored.event_types != event_types {
        return Err(Error::RequestIdReused { part: "address or set of event types" });
    }
    let secret = reveal(service, &stored)?;
    Ok(CreateWebhookResponse { webhook: Some(view(service, stored).await?), secret })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetWebhookRequest,
) -> Result<GetWebhookResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let stored = find(service, &tenant, &request.webhook_id).await?;
    Ok(GetWebhookResponse { webhook: Some(view(service, stored).await?) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListWebhooksRequest,
) -> Result<ListWebhooksResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    checks::optional_id("page_token", page.after_name())?;
    let stored = service.store.webhooks().list(&tenant, page.after_name()).await?;
    let mut named = Vec::new();
    for webhook in stored.into_iter().take(page.fetch_count()) {
        named.push((webhook.name.clone(), view(service, webhook).await?));
    }
    let (webhooks, next_page_token) = page.fill(named);
    Ok(ListWebhooksResponse { webhooks, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateWebhookRequest,
) -> Result<UpdateWebhookResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let UpdateWebhookRequest { webhook_id, url, event_types, description, paused } = request;
    checks::id("webhook_id", &webhook_id)?;
    let event_types = parse_event_types(&event_types)?;
    checks::line("description", description.as_deref().unwrap_or_default(), MAX_DESCRIPTION_BYTES)?;
    if let Some(url) = &url {
        check_url(service, url).await?;
    }
    let updated = service.store.webhooks().update(&tenant, &webhook_id, move |webhook| {
        if let Some(url) = url {
            webhook.url = url;
        }
        if !event_types.is_empty() {
            webhook.event_types = event_types;
        }
        if let Some(description) = description {
            webhook.description = description;
        }
        webhook.paused = paused.unwrap_or(webhook.paused);
        webhook.update_time = clock::now();
    });
    let stored = updated.await?.ok_or_else(|| not_found(&webhook_id))?;
    Ok(UpdateWebhookResponse { webhook: Some(view(service, stored).await?) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteWebhookRequest,
) -> Result<DeleteWebhookResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let webhook = find(service, &tenant, &request.webhook_id).await?;
    service.store.webhooks().delete(&webhook.id).await?;
    Ok(DeleteWebhookResponse {})
}

pub async fn rotate_secret(
    service: &Service,
    caller: Caller,
    request: RotateWebhookSecretRequest,
) -> Result<RotateWebhookSecretResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let name = checks::id("webhook_id", &request.webhook_id)?;
    let request_id = RequestId::parse(&request.request_id)?.scoped("rotate");
    let overlap = match request.overlap {
        None => DEFAULT_OVERLAP,
        given => {
            berth_shared::duration::positive("overlap", given, MAX_OVERLAP)?.unwrap_or_default()
        }
    };
    let keyring = service.keyring.clone();
    let rotated = service.store.webhooks().update(&tenant, &name, move |webhook| {
        if webhook.secret_request_id == request_id {
            return;
        }
        let secret = SigningSecret::generate().seal(&keyring, &webhook.id);
        webhook.previous_secret = std::mem::replace(&mut webhook.secret, secret);
        webhook.secret_request_id = request_id;
        webhook.update_time = clock::now();
        webhook.previous_secret_until = webhook.update_time + overlap;
    });
    let stored = rotated.await?.ok_or_else(|| not_found(&name))?;
    let secret = reveal(service, &stored)?;
    Ok(RotateWebhookSecretResponse { webhook: Some(view(service, stored).await?), secret })
}

pub async fn list_deliveries(
    service: &Service,
    caller: Caller,
    request: ListWebhookDeliveriesRequest,
) -> Result<ListWebhookDeliveriesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let state = checks::known("state", request.state)?;
    let page = Page::<String>::parse(request.page_size, &request.page_token)?;
    checks::optional_id("page_token", page.after_name())?;
    let webhook = find(service, &tenant, &request.webhook_id).await?;
    let deliveries = service.store.webhooks().deliveries();
    let found =
        deliveries.list(&webhook.id, state, page.after.as_deref(), page.fetch_count()).await?;
    let (deliveries, next_page_token) =
        page.fill(found.into_iter().map(|delivery| (delivery.delivery_id.clone(), delivery)));
    Ok(ListWebhookDeliveriesResponse { deliveries, next_page_token })
}

pub async fn resend_delivery(
    service: &Service,
    caller: Caller,
    request: ResendWebhookDeliveryRequest,
) -> Result<ResendWebhookDeliveryResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let webhook = find(service, &tenant, &request.webhook_id).await?;
    let id = checks::id("delivery_id", &request.delivery_id)?;
    match service.store.webhooks().deliveries().resend(&webhook.id, &id, clock::now()).await? {
        None => Err(Error::not_found(Resource::Delivery, "delivery_id", id)),
        delivery => Ok(ResendWebhookDeliveryResponse { delivery }),
    }
}

async fn find(service: &Service, tenant: &Tenant, webhook_id: &str) -> Result<StoredWebhook> {
    let name = checks::id("webhook_id", webhook_id)?;
    service.store.webhooks().get(tenant, &name).await?.ok_or_else(|| not_found(&name))
}

fn not_found(name: &str) -> Error {
    Error::not_found(Resource::Webhook, "webhook_id", name)
}

async fn view(service: &Service, stored: StoredWebhook) -> Result<Webhook> {
    let until = stored.previous_secret_until;
    Ok(Webhook {
        pending_deliveries: service.store.webhooks().deliveries().count_pending(&stored.id).await?,
        webhook_id: stored.name,
        url: stored.url,
        event_types: stored.event_types,
        description: stored.description,
        paused: stored.paused,
        create_time: Some(stored.create_time.into()),
        update_time: Some(stored.update_time.into()),
        previous_secret_expire_time: (until > clock::now()).then(|| until.into()),
    })
}

/// Fails only for a repeated request, on a server that has lost the key of the first one.
fn reveal(service: &Service, webhook: &StoredWebhook) -> Checked<String> {
    let secret = SigningSecret::open(&service.keyring, &webhook.id, &webhook.secret);
    let problem = "no vault key of this server opens the secret that this request made; rotate it";
    Ok(secret.ok_or_else(|| invalid("request_id", problem))?.reveal())
}

async fn check_url(service: &Service, url: &str) -> Checked {
    checks::line("url", url, MAX_URL_BYTES)?;
    if url::Url::parse(url).is_ok_and(|it| !it.username().is_empty() || it.password().is_some()) {
        return Err(invalid("url", "has a user or password in it; verify the signature instead"));
    }
    checks::http_url("url", url)?;
    service.runtime.poster().check(url).await.map_err(|refusal| invalid("url", refusal))
}

/// The types in their usual order, each once.
fn parse_event_types(given: &[String]) -> Checked<Vec<String>> {
    let names = || EventType::ALL.iter().map(|it| it.name());
    if let Some(index) = given.iter().position(|given| names().all(|name| name != given)) {
        let name = String::from_iter(given[index].chars().take(100));
        let problem = format!("Berth never sends {name:?}; {}", choices());
        return Err(invalid(format!("event_types[{index}]"), problem));
    }
    Ok(names().filter(|name| given.iter().any(|it| it == name)).map(String::from).collect())
}

fn choices() -> String {
    let names = Vec::from_iter(EventType::ALL.iter().map(|it| it.name()));
    format!("choose from {}", names.join(", "))
}
