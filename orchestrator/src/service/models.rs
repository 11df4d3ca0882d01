//! Operations that show the server's providers and its catalog of models.

use berth_api::v1::*;
use berth_provider::{Setup, Wait};

use super::error::invalid;
use super::page::Page;
use super::{Caller, Result, Role, Service};

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetModelRequest,
) -> Result<GetModelResponse> {
    caller.authorize(Role::Read)?;
    let default = service.default_model.name.as_deref().unwrap_or_default();
    let name = if request.name.is_empty() { default } else { &request.name };
    if name.is_empty() {
        return Ok(GetModelResponse { model: None });
    }
    let settings = ModelSettings { name: name.into(), ..Default::default() };
    service.providers.check(&settings).map_err(|fault| invalid("name", fault.problem))?;

    let mut model = service.providers.describe(name, Wait::Briefly).await;
    if name == default && service.default_model.context_window.is_some() {
        let facts = model.facts.get_or_insert_default();
        facts.context_window = service.default_model.context_window;
        facts.enforce_window = true;
        model.sources.insert("context_window".into(), FactSource::Config.into());
    }
    Ok(GetModelResponse { model: Some(model) })
}

pub async fn list_providers(
    service: &Service,
    caller: Caller,
    request: ListProvidersRequest,
) -> Result<ListProvidersResponse> {
    caller.authorize(Role::Read)?;
    let page = Page::<String>::parse(request.page_size, &request.page_token)?;
    let rest = service.providers.list().into_iter().filter(|(name, _)| *name > page.after_name());
    let rest = rest.map(|(name, setup)| (name.to_owned(), provider(name, &setup)));
    let (providers, next_page_token) = page.fill(rest);
    Ok(ListProvidersResponse { providers, next_page_token })
}

fn provider(name: &str, setup: &Setup) -> Provider {
    let state = match setup {
        Setup::Ready { .. } => ProviderState::Ready,
        Setup::Assumed { .. } => ProviderState::Assumed,
        Setup::Needs(_) => ProviderState::Incomplete,
        Setup::Invalid(_) => ProviderState::Invalid,
    };
    Provider { name: name.into(), state: state.into(), setup: setup.to_string() }
}
