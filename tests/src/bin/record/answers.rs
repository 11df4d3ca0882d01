//! Records the services' responses about their data, which a later version must reproduce.

use serde_json::{Value, json};

use crate::api::{Api, PROTOS, items};

const STATES: [&str; 5] = ["IDLE", "WAITING", "ARCHIVED", "EXPIRED", "RUNNING"];

struct Notes<'a> {
    api: &'a Api,
    calls: Vec<Value>,
}

impl Notes<'_> {
    async fn note(&mut self, method: &str, request: Value) -> Value {
        let answer = self.api.call(method, request.clone()).await;
        self.calls.push(json!({"method": method, "request": request, "answer": answer}));
        answer
    }

    /// A running session resumes as soon as it is opened, so only its log is recorded, and that may
    /// grow.
    async fn session(&mut self, session: &Value) {
        let id = &session["session_id"];
        self.note("ListEvents", json!({"session_id": id, "page_size": 1000})).await;
        if session["state"] == "SESSION_STATE_RUNNING" {
            self.calls.last_mut().expect("it was just noted")["grows"] = true.into();
        } else {
            self.note("GetSession", json!({"session_id": id})).await;
            self.note("ListMessages", json!({"session_id": id, "page_size": 1000})).await;
        }
        self.note("ListPendingMessages", json!({"session_id": id})).await;
    }
}

pub async fn of_orchestrator(api: &Api) -> Vec<Value> {
    let mut notes = Notes { api, calls: Vec::new() };
    let mut listings =
        STATES.map(|state| json!({"state": format!("SESSION_STATE_{state}")})).to_vec();
    listings.push(json!({"parent_session_id": "parent"}));
    for listing in listings {
        let listed = if listing["state"] == "SESSION_STATE_RUNNING" {
            api.call("ListSessions", listing).await
        } else {
            notes.note("ListSessions", listing).await
        };
        for session in items(&listed["sessions"]) {
            notes.session(session).await;
        }
    }
    let message = api.event("files", "message_received", 1).await;
    let image = items(&message["content"]).iter().find_map(|block| block.get("image"));
    let blob = &image.expect("the first message has an image")["blob_id"];
    for (method, request) in [
        ("ListSessions", json!({"labels": {"team": "docks"}})),
        ("GetBlob", json!({"session_id": "files", "blob_id": blob})),
        ("StreamTurns", json!({})),
        ("ListAgents", json!({})),
        ("GetAgent", json!({"agent_id": "keeper", "version": 1})),
        ("ListEnvironments", json!({})),
        ("ListVaults", json!({})),
        ("ListMemories", json!({"store_id": "default", "identity": "ada"})),
        ("ListMemories", json!({"store_id": "default", "identity": "ada", "query": "boats"})),
        ("GetProfile", json!({"identity": "ada"})),
        ("GetSkill", json!({"skill_id": "greet"})),
        ("ListPacks", json!({})),
        ("ListSkillCandidates", json!({})),
    ] {
        notes.note(method, request).await;
    }
    notes.calls
}

/// Leaves out what a restart or the passing of time changes.
pub async fn of_sandbox(api: &Api) -> Vec<Value> {
    let mut notes = Notes { api, calls: Vec::new() };
    for sandbox in items(&api.call("ListSandboxes", json!({})).await["sandboxes"]) {
        if sandbox["state"] == "SANDBOX_STATE_PARKED" && sandbox["expire_time"].is_null() {
            notes.note("GetSandbox", json!({"sandbox_id": sandbox["sandbox_id"]})).await;
        }
    }
    for snapshot in items(&api.call("ListSnapshots", json!({})).await["snapshots"]) {
        if !snapshot["expire_time"].is_null() {
            api.call("DeleteSnapshot", json!({"snapshot_id": snapshot["snapshot_id"]})).await;
        }
    }
    notes.note("ListSnapshots", json!({})).await;
    notes.calls
}

/// The cases of `Event.kind` that no log has.
pub fn missing_kinds(calls: &[Value]) -> Vec<String> {
    let logs = calls.iter().filter(|call| call["method"] == "ListEvents");
    let events = Vec::from_iter(logs.flat_map(|call| items(&call["answer"]["events"])));
    let event = PROTOS.get_message_by_name("berth.v1.Event").expect("there are events");
    let kind = event.oneofs().find(|oneof| oneof.name() == "kind").expect("they have a kind");
    let cases = kind.fields().map(|case| case.name().to_owned());
    cases.filter(|case| events.iter().all(|event| event.get(case).is_none())).collect()
}
