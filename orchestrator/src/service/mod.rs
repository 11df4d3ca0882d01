//! The gRPC services. Requests are checked here, once, and become commands in a session's inbox
//! or reads of the store, so any replica can answer any call.

pub mod access;
mod actions;
mod attachments;
mod blueprint;
mod checks;
mod client_calls;
mod commands;
mod context;
mod definitions;
mod diff;
mod drafts;
mod errors;
mod forks;
mod goals;
mod history;
mod masked_exec;
mod memories;
mod messages;
mod moments;
mod repeats;
mod routes;
mod sessions;
mod skills;
mod streams;
mod teams;
mod vaults;
mod workspace;

use std::sync::Arc;

use berth_api::v1::agent_service_server::AgentServiceServer;
use berth_api::v1::environment_service_server::EnvironmentServiceServer;
use berth_api::v1::session_service_server::SessionServiceServer;
use berth_api::v1::vault_service_server::VaultServiceServer;
use berth_api::v1::workspace_service_server::WorkspaceServiceServer;
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::server::Server;
use futures::stream::BoxStream;
use prost::Message;
use tonic::Status;

use crate::runtime::Runtime;
use crate::service::access::Access;
use crate::store::Store;

/// A page stops here, to stay under the 4 MiB that gRPC clients accept by default.
const PAGE_BYTES: usize = 3 << 20;

type Result<T> = std::result::Result<T, Status>;
type Updates<T> = BoxStream<'static, Result<T>>;

#[derive(Clone)]
pub struct Api {
    pub runtime: Arc<Runtime>,
    pub access: Arc<Access>,
    pub default_model: Arc<str>,
    pub default_context_window: Option<i32>,
}

impl Api {
    pub fn add_to(self, server: Server) -> Server {
        skills::add_to(self.clone(), memories::add_to(self.clone(), server))
            .add(AgentServiceServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add(
                EnvironmentServiceServer::new(self.clone())
                    .max_decoding_message_size(MAX_MESSAGE_BYTES),
            )
            .add(
                WorkspaceServiceServer::new(self.clone())
                    .max_decoding_message_size(MAX_MESSAGE_BYTES),
            )
            .add(VaultServiceServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add(SessionServiceServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    fn store(&self) -> &Store {
        &self.runtime.store
    }
}

/// Cuts a page from items with their cursors, of which the caller fetched one more than `size`.
fn paginate<C: std::fmt::Display, T: Message>(
    items: impl IntoIterator<Item = (C, T)>,
    size: usize,
) -> (Vec<T>, String) {
    let (mut page, mut bytes, mut last) = (Vec::new(), 0, None);
    for (cursor, item) in items {
        bytes += item.encoded_len();
        if let Some(last) = last.filter(|_| page.len() == size || bytes > PAGE_BYTES) {
            return (page, berth_shared::page::token(last));
        }
        page.push(item);
        last = Some(cursor);
    }
    (page, String::new())
}
