//! Operations on a tenant's API keys. None lets a client gain time beyond its own key's, or lock its
//! tenant out.

use std::time::Duration;

use berth_api::v1::create_key_request::Expiration;
use berth_api::v1::*;
use berth_machine::Time;

use super::checks::{self, Checked};
use super::error::invalid;
use super::idempotency::RequestId;
use super::page::Page;
use super::{Caller, Error, Resource, Result, Role, Service};
use crate::clock;
use crate::store::{CreationCursor, KeyCreation, NewKey, Revocation};

const MAX_NOTE_BYTES: usize = 256;
const MAX_LIFETIME: Duration = Duration::from_secs(36_500 * 86_400);

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateKeyRequest,
) -> Result<CreateKeyResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let CreateKeyRequest { role, note, expiration, request_id } = request;
    let role = Role::from(checks::known::<KeyRole>("role", role)?);
    checks::line("note", &note, MAX_NOTE_BYTES)?;
    let request_id = RequestId::parse(&request_id)?.or_new();
    let now = clock::now();
    let expire_time = expiration.map(|it| expire_time(it, now)).transpose()?;

    if caller.key_id().is_none() && (role != Role::Admin || expire_time.is_some()) {
        return Err(Error::FirstKeyNotAdmin);
    }
    if let Some(limit) = caller.key_expire_time()
        && expire_time.is_none_or(|time| time > limit)
    {
        return Err(Error::KeyOutlivesCreator(limit.into()));
    }

    let new = NewKey { tenant, role, note: note.clone(), expire_time };
    let creator_id = caller.key_id().map(Into::into);
    match service.store.api_keys().create_for_client(new, creator_id, request_id, now).await? {
        KeyCreation::Created(key, secret) => {
            Ok(CreateKeyResponse { key: Some(key.into()), secret })
        }
        KeyCreation::CreatorRefused => Err(Error::KeyUnknown),
        KeyCreation::Repeated(key) => {
            let first_expiry = expiration.map(|it| match it {
                Expiration::ExpireTime(time) => time.into(),
                Expiration::Ttl(ttl) => key.create_time + ttl.try_into().unwrap_or_default(),
            });
            let parts = [
                ("role", key.role == role),
                ("note", key.note == note),
                ("expiration", key.expire_time == first_expiry),
            ];
            if let Some((part, _)) = parts.into_iter().find(|(_, is_same)| !is_same) {
                return Err(Error::RequestIdReused { part });
            }
            Ok(CreateKeyResponse { key: Some(key.into()), secret: String::new() })
        }
    }
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListKeysRequest,
) -> Result<ListKeysResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let page = Page::<CreationCursor>::parse(request.page_size, &request.page_token)?;
    let keys = service.store.api_keys().list(&tenant, page.after.as_ref(), page.fetch_count());
    let keys = keys.await?.into_iter().map(Key::from);
    let (keys, next_page_token) =
        page.fill(keys.map(|key| (CreationCursor::new(key.create_time, &key.key_id), key)));
    Ok(ListKeysResponse { keys, next_page_token })
}

pub async fn revoke(
    service: &Service,
    caller: Caller,
    request: RevokeKeyRequest,
) -> Result<RevokeKeyResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    // The usual errors would quote the field.
    if request.key_id.starts_with("berth_") {
        return Err(invalid("key_id", "is a whole key; give only its id, as in berth_ID_…").into());
    }
    let key_id = checks::id("key_id", &request.key_id)?;
    match service.store.api_keys().revoke_for_client(&tenant, &key_id, clock::now()).await? {
        Revocation::Revoked(key) => Ok(RevokeKeyResponse { key: Some(key.into()) }),
        Revocation::NotFound => Err(Error::not_found(Resource::Key, "key_id", key_id)),
        Revocation::LastAdmin => Err(Error::LastAdminKey),
    }
}

fn expire_time(expiration: Expiration, now: Time) -> Checked<Time> {
    match expiration {
        Expiration::ExpireTime(time) => checks::future_time("expire_time", time, now, MAX_LIFETIME),
        Expiration::Ttl(ttl) => berth_shared::duration::positive("ttl", Some(ttl), MAX_LIFETIME)?
            .map(|ttl| now + ttl)
            .ok_or_else(|| invalid("ttl", "is zero; leave it unset for a key that never expires")),
    }
}
