//! The gRPC edge: [`routes`] maps each RPC to a service function, and [`status`] maps each service
//! error to a gRPC status.

mod routes;
mod status;

use std::sync::Arc;

use berth_shared::auth::{self, Authenticator, Extensions, HeaderMap};
use tonic::{Request, Status};

pub use self::routes::add_services;
use crate::service::{Access, Caller};

/// Identifies the caller from the `authorization` header, before the request's body is read. The
/// service function then checks the caller's role.
pub struct BearerAuth(pub Arc<Access>);

#[tonic::async_trait]
impl Authenticator for BearerAuth {
    fn requires_credentials(&self) -> bool {
        self.0.requires_keys()
    }

    async fn refresh(&self) {
        // If the database is down, the earlier answer stands.
        let _ = self.0.refresh().await;
    }

    async fn authenticate(
        &self,
        headers: &HeaderMap,
        extensions: &mut Extensions,
    ) -> Result<(), Status> {
        extensions.insert(self.0.authenticate(auth::bearer(headers)).await?);
        Ok(())
    }
}

/// Splits a request into the caller that [`BearerAuth`] found and the message.
fn unpack<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    let caller = extensions.remove();
    Ok((caller.ok_or_else(|| Status::internal("the call was not authenticated"))?, message))
}
