//! The services that the orchestrator calls during a recording: the scripted model, and a hook.

use berth_api::v1::hook_service_server::{HookService, HookServiceServer};
use berth_api::v1::{DecideRequest, DecideResponse, Decision, ObserveRequest, ObserveResponse};
use berth_tests::WAIT_TIMEOUT;
use berth_tests::model::{self, Message, Reply};
use serde_json::json;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

pub const NEVER_ANSWERED: &str = "Take your time.";
pub const ANSWERED_AT_THE_SECOND_TRY: &str = "Think it over.";

/// Makes one call for each line `$ COMMAND`, `>>> CODE` or `!TOOL JSON` of a task, then answers.
pub fn script(request: &model::Request) -> Reply {
    if request.system.starts_with("You distil") {
        let skill = json!({"name": "notes", "description": "Keeps notes", "instructions": "Write them down", "score": 0.5});
        return Reply::text(skill.to_string());
    }
    if request.system.starts_with("You grade") {
        return Reply::text(
            json!({"verdict": "satisfied", "feedback": "It is there."}).to_string(),
        );
    }
    if request.system.starts_with("You write the summary") {
        return Reply::text("Two things were looked up.");
    }
    let task = match (request.messages.last(), request.last_user_text()) {
        (Some(Message::Result(_)), _) => "",
        (_, NEVER_ANSWERED) => return Reply::silence(),
        (_, ANSWERED_AT_THE_SECOND_TRY) => {
            return Reply::reasoning("Hm.").and_text("Yes.").after([Reply::error(529, "busy")]);
        }
        (_, task) => task,
    };
    let timeout = WAIT_TIMEOUT.as_millis() as u64;
    let calls = task.lines().filter_map(|line| match line.split_once(' ')? {
        ("$", command) => Some(("bash", json!({"command": command, "timeout_ms": timeout}))),
        (">>>", code) => Some(("python", json!({"code": code, "timeout_ms": timeout}))),
        (tool, arguments) => Some((tool.strip_prefix('!')?, serde_json::from_str(arguments).ok()?)),
    });
    let reply = calls.fold(None, |reply: Option<Reply>, (tool, arguments)| {
        Some(reply.unwrap_or_default().and_call(tool, arguments))
    });
    reply.unwrap_or_else(|| Reply::text("Done."))
}

/// Serves a hook that allows everything, and returns its URL.
pub fn serve_hook() -> String {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let url = format!("http://{}", incoming.local_addr().expect("it is bound"));
    tokio::spawn(Server::builder().serve_with_incoming(HookServiceServer::new(Lenient), incoming));
    url
}

struct Lenient;

#[tonic::async_trait]
impl HookService for Lenient {
    async fn decide(&self, _: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        Ok(Response::new(DecideResponse { decision: Decision::Allow.into(), ..Default::default() }))
    }

    async fn observe(
        &self,
        _: Request<ObserveRequest>,
    ) -> Result<Response<ObserveResponse>, Status> {
        Ok(Response::new(ObserveResponse {}))
    }
}
