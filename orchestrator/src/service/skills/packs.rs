//! Operations on packs: named sets of skills, tools and knowledge that an agent can include.

use berth_api::v1::*;
use berth_machine::{built_in_tool, built_in_tools};
use berth_shared::spec::hosts::HostPattern;
use prost::Message;

use crate::clock;
use crate::service::checks::{self, Checked, VersionedId};
use crate::service::definitions::{self, toolsets};
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Invalid, Resource, Result, Role, Service};
use crate::skills::requirements::is_package_character;

const MAX_ENTRIES: usize = 256;

pub async fn save(
    service: &Service,
    caller: Caller,
    request: SavePackRequest,
) -> Result<SavePackResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let pack = request.pack.ok_or_else(|| invalid("pack", "is missing"))?;
    check(&pack)?;
    let save = definitions::save_over(pack.version);
    let saved = service.store.packs().save(&tenant, pack, save, clock::now()).await?;
    Ok(SavePackResponse { pack: Some(saved) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetPackRequest,
) -> Result<GetPackResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("pack_id", &request.pack_id, request.version)?;
    match service.store.packs().get(&tenant, wanted.id, wanted.version).await? {
        None => Err(Error::version_not_found(Resource::Pack, "pack_id", &wanted)),
        pack => Ok(GetPackResponse { pack }),
    }
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListPacksRequest,
) -> Result<ListPacksResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let packs = service.store.packs().list(&tenant, page.after_name(), page.fetch_count()).await?;
    let (packs, next_page_token) =
        page.fill(packs.into_iter().map(|pack| (pack.pack_id.clone(), pack)));
    Ok(ListPacksResponse { packs, next_page_token })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeletePackRequest,
) -> Result<DeletePackResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let name = checks::id("pack_id", &request.pack_id)?;
    if service.store.packs().delete(&tenant, &name).await? {
        Ok(DeletePackResponse {})
    } else {
        Err(Error::not_found(Resource::Pack, "pack_id", &name))
    }
}

fn check(pack: &Pack) -> Checked {
    checks::id("pack.pack_id", &pack.pack_id)?;
    checks::not_negative("pack.version", pack.version)?;
    checks::size("pack", pack.encoded_len(), definitions::MAX_BYTES)?;
    super::check_references("pack.skills", &pack.skills)?;
    check_tools(pack)?;
    let Some(needs) = &pack.requirements else { return Ok(()) };
    let is_host = |text: &str| text.parse::<HostPattern>().is_ok_and(|host| !host.is_wildcard());
    let is_package = |text: &str| text.chars().all(is_package_character);
    let is_variable =
        |text: &str| !text.contains(|c: char| c == '=' || c.is_control() || c.is_whitespace());
    check_names(
        "requirements.hosts",
        &needs.hosts,
        is_host,
        "one host, such as example.com or example.com:8443",
    )?;
    check_names("requirements.apt", &needs.apt, is_package, "a package's name, with no version")?;
    check_names("requirements.pip", &needs.pip, is_package, "a package's name, with no version")?;
    check_names(
        "requirements.variables",
        &needs.variables,
        is_variable,
        "a variable's name, such as API_URL",
    )
}

/// A pack's tools become an agent's, so they get the same checks.
fn check_tools(pack: &Pack) -> Checked {
    let names = format!(
        "one of {}",
        Vec::from_iter(built_in_tools().iter().map(|tool| tool.name())).join(", ")
    );
    check_names(
        "builtin_tools",
        &pack.builtin_tools,
        |name| built_in_tool(name).is_some(),
        &names,
    )?;
    let agent = Agent {
        client_tools: pack.client_tools.clone(),
        mcp_servers: pack.mcp_servers.clone(),
        ..Agent::default()
    };
    toolsets::check_agent(&agent)
        .map_err(|fault| Invalid { field: fault.field.replacen("agent", "pack", 1), ..fault })
}

/// Checks a list of names. `wanted` describes a valid one.
fn check_names(
    field: &str,
    names: &[String],
    is_valid: impl Fn(&str) -> bool,
    wanted: &str,
) -> Checked {
    checks::each(&format!("pack.{field}"), names, MAX_ENTRIES, |field, name| {
        if name.is_empty() || !is_valid(name) {
            return Err(invalid(field, format!("is {name:?}; write {wanted}")));
        }
        Ok(())
    })
}
