//! Lists of agents or environments.

use berth_api::v1::TimeRange;
use berth_machine::Time;

use super::{Versioned, find};
use crate::ids::{self, Tenant};
use crate::service::checks::{self, VersionedId};
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Result, Service};
use crate::store::{DefinitionFilter, Position};

pub struct Listing {
    pub page: Page<String>,
    pub show_archived: bool,
    pub created: Option<TimeRange>,
    pub newest_first: bool,
}

pub async fn list<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    listing: Listing,
) -> Result<(Vec<D>, String)> {
    let Listing { page, show_archived, created, newest_first } = listing;
    let filter = DefinitionFilter { show_archived, created: checks::time_range(created) };
    if newest_first {
        by_age(service, tenant, &filter, page).await
    } else {
        by_name(service, tenant, &filter, page).await
    }
}

/// `default` comes first, whether it is built in or saved.
async fn by_name<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    filter: &DefinitionFilter,
    page: Page<String>,
) -> Result<(Vec<D>, String)> {
    let mut all = Vec::new();
    if page.after.is_none() {
        all.push(find::<D>(service, tenant, VersionedId::latest(ids::DEFAULT)).await?);
        all.retain(|default| filter.created.contains(&created_at(default)));
    }
    let after = if page.after_name() == ids::DEFAULT { "" } else { page.after_name() };
    checks::optional_id("page_token", after)?;
    // One more, in case a saved `default` is among them.
    let count = page.fetch_count() + 1;
    let saved = service.store.definitions::<D>();
    let saved = saved.search(tenant, filter, Position::AfterName(after), count).await?;
    all.extend(saved.into_iter().filter(|definition| definition.name() != ids::DEFAULT));
    Ok(page.fill(all.into_iter().map(|definition| (definition.name().to_owned(), definition))))
}

async fn by_age<D: Versioned>(
    service: &Service,
    tenant: &Tenant,
    filter: &DefinitionFilter,
    page: Page<String>,
) -> Result<(Vec<D>, String)> {
    let position = match &page.after {
        None => Position::Before { created_at: i64::MAX, name: "" },
        Some(cursor) => parse_cursor(cursor).ok_or_else(|| {
            invalid("page_token", "is not one that this call gave with this order")
        })?,
    };
    let saved = service.store.definitions::<D>();
    let found = saved.search(tenant, filter, position, page.fetch_count()).await?;
    Ok(page.fill(found.into_iter().map(|it| (format!("{}/{}", created_at(&it), it.name()), it))))
}

fn parse_cursor(cursor: &str) -> Option<Position<'_>> {
    let (time, name) = cursor.split_once('/')?;
    Some(Position::Before { created_at: time.parse().ok()?, name })
}

fn created_at(definition: &impl Versioned) -> i64 {
    definition.create_time().map_or(0, |time| Time::from(time).0)
}
