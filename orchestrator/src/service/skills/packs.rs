//! Packs.

use berth_api::v1::*;
use berth_machine::tools::Builtin;
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::{self, invalid};
use prost::Message;

use crate::clock;
use crate::service::access::Caller;
use crate::service::definitions::toolsets;
use crate::service::{Api, Result, checks, errors, paginate};
use crate::skills::requirements::{host_and_port, is_package_character};
use crate::store::Save;

const MAX_BYTES: usize = 512 << 10;
const MAX_ENTRIES: usize = 256;

pub async fn save(api: &Api, caller: Caller, request: SavePackRequest) -> Result<SavePackResponse> {
    let pack = request.pack.ok_or_else(|| invalid("pack", "is missing"))?;
    check(&pack)?;
    let save = if pack.version == 0 { Save::OverAnything } else { Save::OverVersion(pack.version) };
    let saved = api.store().save_definition(&caller.tenant, pack, save, clock::now()).await?;
    Ok(SavePackResponse { pack: Some(saved) })
}

pub async fn get(api: &Api, caller: Caller, request: GetPackRequest) -> Result<GetPackResponse> {
    let asked = super::versioned("pack_id", &request.pack_id, request.version)?;
    match api.store().definition(&caller.tenant, &request.pack_id, request.version).await? {
        None => Err(errors::not_found("pack", "pack_id", &asked)),
        pack => Ok(GetPackResponse { pack }),
    }
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListPacksRequest,
) -> Result<ListPacksResponse> {
    let size = page::size(request.page_size)?;
    let after = page::cursor::<String>(&request.page_token)?.unwrap_or_default();
    let packs = api.store().list_definitions::<Pack>(&caller.tenant, &after, size + 1).await?;
    let (packs, next_page_token) =
        paginate(packs.into_iter().map(|pack| (pack.pack_id.clone(), pack)), size);
    Ok(ListPacksResponse { packs, next_page_token })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeletePackRequest,
) -> Result<DeletePackResponse> {
    let name = ClientId::parse("pack_id", &request.pack_id)?;
    if api.store().delete_definition::<Pack>(&caller.tenant, &name).await? {
        Ok(DeletePackResponse {})
    } else {
        Err(errors::not_found("pack", "pack_id", &name))
    }
}

fn check(pack: &Pack) -> Result<()> {
    ClientId::parse("pack.pack_id", &pack.pack_id)?;
    checks::within("pack.version", Some(pack.version), 0..=i32::MAX)?;
    checks::size("pack", pack.encoded_len(), MAX_BYTES)?;
    super::references("pack.skills", &pack.skills)?;
    check_tools(pack)?;
    let Some(needs) = &pack.requirements else { return Ok(()) };
    let is_host = |text: &str| host_and_port(text).is_some();
    let is_package = |text: &str| text.chars().all(is_package_character);
    let is_variable =
        |text: &str| !text.contains(|c: char| c == '=' || c.is_control() || c.is_whitespace());
    each(
        "requirements.hosts",
        &needs.hosts,
        is_host,
        "one host, such as example.com or example.com:8443",
    )?;
    each("requirements.apt", &needs.apt, is_package, "a package's name, with no version")?;
    each("requirements.pip", &needs.pip, is_package, "a package's name, with no version")?;
    each(
        "requirements.variables",
        &needs.variables,
        is_variable,
        "a variable's name, such as API_URL",
    )
}

/// They become an agent's tools, so they are checked as those.
fn check_tools(pack: &Pack) -> Result<()> {
    let names = format!("one of {}", Builtin::ALL.map(Builtin::name).join(", "));
    each("builtin_tools", &pack.builtin_tools, |name| Builtin::named(name).is_some(), &names)?;
    let agent = Agent {
        client_tools: pack.client_tools.clone(),
        mcp_servers: pack.mcp_servers.clone(),
        ..Agent::default()
    };
    toolsets::check_agent(&agent).map_err(|refusal| {
        let field = status::field(&refusal).unwrap_or_default();
        let problem = refusal.message().trim_start_matches(&format!("{field}: "));
        invalid(field.replacen("agent", "pack", 1), problem)
    })
}

fn each(field: &str, texts: &[String], is_good: impl Fn(&str) -> bool, wanted: &str) -> Result<()> {
    checks::each(&format!("pack.{field}"), texts, MAX_ENTRIES, |field, text| {
        if !text.is_empty() && is_good(text) {
            Ok(())
        } else {
            Err(invalid(field, format!("is {text:?}; write {wanted}")))
        }
    })
}
