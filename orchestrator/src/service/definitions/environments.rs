//! Operations on environments. An environment passes the sandbox service's own checks before it is
//! saved, so that a mistake shows now and not when a session first needs its sandbox.

use berth_api::v1::*;
use berth_shared::spec;

use super::Versioned;
use super::lists::{self, Listing};
use crate::ids;
use crate::service::checks::{self, Checked, VersionedId};
use crate::service::page::Page;
use crate::service::{Caller, Error, Invalid, Resource, Result, Role, Service};

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateEnvironmentRequest,
) -> Result<CreateEnvironmentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let environment = super::create(service, &tenant, request.environment).await?;
    Ok(CreateEnvironmentResponse { environment: Some(environment) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetEnvironmentRequest,
) -> Result<GetEnvironmentResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("environment_id", &request.environment_id, request.version)?;
    Ok(GetEnvironmentResponse { environment: Some(super::find(service, &tenant, wanted).await?) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListEnvironmentsRequest,
) -> Result<ListEnvironmentsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let listing = Listing {
        page: Page::parse(request.page_size, &request.page_token)?,
        show_archived: request.show_archived,
        created: request.created,
        newest_first: request.newest_first,
    };
    let (environments, next_page_token) = lists::list(service, &tenant, listing).await?;
    Ok(ListEnvironmentsResponse { environments, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateEnvironmentRequest,
) -> Result<UpdateEnvironmentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let environment =
        super::update(service, &tenant, request.environment, request.allow_missing).await?;
    Ok(UpdateEnvironmentResponse { environment: Some(environment) })
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveEnvironmentRequest,
) -> Result<ArchiveEnvironmentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let environment = super::archive(service, &tenant, &request.environment_id).await?;
    Ok(ArchiveEnvironmentResponse { environment: Some(environment) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteEnvironmentRequest,
) -> Result<DeleteEnvironmentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    super::delete::<Environment>(service, &tenant, &request.environment_id).await?;
    Ok(DeleteEnvironmentResponse {})
}

impl Versioned for Environment {
    const RESOURCE: Resource = Resource::Environment;
    const ID_FIELD: &str = "environment_id";

    fn built_in() -> Self {
        Self {
            environment_id: ids::DEFAULT.into(),
            description: "The sandbox service's image and limits, with no network.".into(),
            ..Self::default()
        }
    }

    fn create_time(&self) -> Option<prost_types::Timestamp> {
        self.create_time
    }

    fn check(&self, _: &Service) -> Checked {
        super::check_description("environment", &self.display_name, &self.labels)?;
        if !self.search_url.is_empty() {
            checks::http_url("environment.search_url", &self.search_url)?;
        }
        check_sandbox_settings(self)
            .map_err(|fault| Invalid { field: format!("environment.{}", fault.field), ..fault })
    }

    fn name_taken(name: String) -> Error {
        Error::EnvironmentExists(name)
    }
}

fn check_sandbox_settings(environment: &Environment) -> Checked {
    spec::image(&environment.image)?;
    spec::resources(environment.resources)?;
    spec::variables(environment.variables.clone())?;
    spec::network(environment.network.clone())?;
    spec::setup(environment.setup.clone())?;
    spec::user(&environment.user)?;
    spec::workdir(&environment.workdir)?;
    Ok(())
}
