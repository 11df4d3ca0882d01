//! Berth's side of a connection: what it declares, and how it answers a server's requests.

use std::sync::Arc;

use rmcp::model::{
    ClientCapabilities, ClientConfig, ClientResult, CustomResult, ElicitationCapability, ErrorCode,
    ErrorData, FormElicitationCapability, Implementation, ProtocolVersion, ServerNotification,
    ServerRequest, UrlElicitationCapability,
};
use rmcp::service::{NotificationContext, RequestContext};
use rmcp::{RoleClient, Service};

use super::prompt::{self, Prompt};
use super::questions::Questions;

pub struct Client {
    pub version: ProtocolVersion,
    pub questions: Arc<Questions>,
}

impl Service<RoleClient> for Client {
    async fn handle_request(
        &self,
        request: ServerRequest,
        context: RequestContext<RoleClient>,
    ) -> Result<ClientResult, ErrorData> {
        match request.method() {
            "ping" => Ok(ClientResult::empty(())),
            prompt::METHOD => {
                let request = serde_json::to_value(&request).unwrap_or_default();
                let prompt = Prompt::parse(&request["params"])
                    .map_err(|problem| ErrorData::invalid_params(problem.to_string(), None))?;
                let answer = context.ct.run_until_cancelled(self.questions.ask(prompt)).await;
                let answer = answer.unwrap_or_else(prompt::dismissal);
                Ok(ClientResult::CustomResult(CustomResult(answer)))
            }
            method => Err(ErrorData::new(ErrorCode::METHOD_NOT_FOUND, method.to_owned(), None)),
        }
    }

    async fn handle_notification(
        &self,
        _: ServerNotification,
        _: NotificationContext<RoleClient>,
    ) -> Result<(), ErrorData> {
        Ok(())
    }

    fn get_info(&self) -> ClientConfig {
        let mut capabilities = ClientCapabilities::default();
        let elicitation = ElicitationCapability::new()
            .with_form(FormElicitationCapability::new())
            .with_url(UrlElicitationCapability::new());
        capabilities.elicitation = Some(elicitation);
        let berth = Implementation::new("berth", env!("CARGO_PKG_VERSION"));
        ClientConfig::new(capabilities, berth).with_protocol_version(self.version.clone())
    }
}
