//! Environments.

use berth_api::v1::*;
use berth_shared::spec;

use super::Resource;
use crate::ids;
use crate::service::access::Caller;
use crate::service::{Api, Result};

impl Resource for Environment {
    fn built_in() -> Self {
        Self {
            environment_id: ids::DEFAULT.into(),
            description: "The sandbox service's image and limits, with no network.".into(),
            ..Self::default()
        }
    }

    fn check(&self, _: &Api) -> Result<()> {
        if !self.search_url.is_empty() {
            crate::service::checks::http_url("environment.search_url", &self.search_url)?;
        }
        let checks = [
            spec::image(&self.image).err(),
            spec::resources(self.resources).err(),
            spec::variables(self.variables.clone()).err(),
            spec::network(self.network.clone()).err(),
            spec::setup(self.setup.clone()).err(),
        ];
        let refusal = checks.into_iter().flatten().next();
        refusal.map_or(Ok(()), |refusal| Err(spec::within("environment", &refusal)))
    }
}

pub async fn create(
    api: &Api,
    caller: Caller,
    request: CreateEnvironmentRequest,
) -> Result<CreateEnvironmentResponse> {
    Ok(CreateEnvironmentResponse {
        environment: super::create(api, &caller.tenant, request.environment).await?,
    })
}

pub async fn get(
    api: &Api,
    caller: Caller,
    request: GetEnvironmentRequest,
) -> Result<GetEnvironmentResponse> {
    Ok(GetEnvironmentResponse {
        environment: Some(
            super::find(api, &caller.tenant, &request.environment_id, request.version).await?,
        ),
    })
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListEnvironmentsRequest,
) -> Result<ListEnvironmentsResponse> {
    let (environments, next_page_token) =
        super::list(api, &caller.tenant, request.page_size, &request.page_token).await?;
    Ok(ListEnvironmentsResponse { environments, next_page_token })
}

pub async fn update(
    api: &Api,
    caller: Caller,
    request: UpdateEnvironmentRequest,
) -> Result<UpdateEnvironmentResponse> {
    Ok(UpdateEnvironmentResponse {
        environment: super::update(api, &caller.tenant, request.environment, request.allow_missing)
            .await?,
    })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteEnvironmentRequest,
) -> Result<DeleteEnvironmentResponse> {
    super::delete::<Environment>(api, &caller.tenant, &request.environment_id)
        .await
        .map(|()| DeleteEnvironmentResponse {})
}
