//! The report of tokens and cost.

use berth_api::v1::{ListUsageRequest, ListUsageResponse};

use super::checks::{self, Checked, MAX_LABEL_BYTES};
use super::error::invalid;
use super::page::Page;
use super::{Caller, Result, Role, Service};
use crate::store::{Dimension, UsageQuery};

const MAX_DIMENSIONS: usize = 8;
const MAX_MODEL_BYTES: usize = 512;

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListUsageRequest,
) -> Result<ListUsageResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<u32>::parse(request.page_size, &request.page_token)?;
    let query = parse(request)?;
    let usage = service.store.usage();
    let incomplete = usage.is_incomplete(&tenant).await?;
    let offset = page.after.unwrap_or(0);
    let rows = usage.report(&tenant, &query, offset, page.fetch_count()).await?;
    let (rows, next_page_token) = page.fill((u64::from(offset) + 1..).zip(rows));
    Ok(ListUsageResponse { rows, next_page_token, incomplete })
}

fn parse(request: ListUsageRequest) -> Checked<UsageQuery> {
    let ListUsageRequest { first_day, last_day, model, agent_id, labels, group_by, .. } = request;
    check_day("first_day", &first_day)?;
    check_day("last_day", &last_day)?;
    if !last_day.is_empty() && last_day < first_day {
        return Err(invalid("last_day", format!("is {last_day}, before first_day {first_day}")));
    }
    checks::line("model", &model, MAX_MODEL_BYTES)?;
    checks::optional_id("agent_id", &agent_id)?;
    checks::labels(&labels)?;
    checks::count("group_by", group_by.len(), MAX_DIMENSIONS)?;
    let group_by = group_by.iter().enumerate();
    let group_by = group_by.map(|(index, text)| dimension(&format!("group_by[{index}]"), text));
    let group_by = group_by.collect::<Checked<_>>()?;
    Ok(UsageQuery { first_day, last_day, model, agent_id, labels, group_by })
}

fn check_day(field: &str, day: &str) -> Checked {
    if day.is_empty() || humantime::parse_rfc3339(&format!("{day}T00:00:00Z")).is_ok() {
        return Ok(());
    }
    Err(invalid(field, format!("is {day:?}; write a date as YYYY-MM-DD")))
}

fn dimension(field: &str, text: &str) -> Checked<Dimension> {
    match (text, text.strip_prefix("label:")) {
        ("day", _) => Ok(Dimension::Day),
        ("model", _) => Ok(Dimension::Model),
        ("agent", _) => Ok(Dimension::Agent),
        (_, Some(name)) if !name.is_empty() => {
            checks::line(field, name, MAX_LABEL_BYTES)?;
            Ok(Dimension::Label(name.to_owned()))
        }
        _ => Err(invalid(field, format!("is {text:?}; use day, model, agent or label:NAME"))),
    }
}
