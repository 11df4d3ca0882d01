//! Starts an orchestrator, and a model whose replies the test chooses before each turn.

use std::sync::Arc;

use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Service, isolated, run, tool};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::client::Client;
use crate::rows::with;

pub struct Stack {
    pub berth: Service,
    pub api: Client,
    pub model: Model,
    replies: Arc<Mutex<Vec<Reply>>>,
}

impl Stack {
    pub async fn alone() -> Self {
        Self::of(Launch::orchestrator_alone()).await
    }

    /// The model's context window is so large that automatic compaction never runs.
    pub async fn of(launch: Launch) -> Self {
        let replies = Arc::new(Mutex::new(Vec::<Reply>::new()));
        let script = replies.clone();
        let model = Model::start(move |request| {
            script.lock().get(request.step()).cloned().unwrap_or(Reply::text("Done."))
        })
        .await;
        let berth = launch.model(&model).flag("context-window", 100_000_000).start().await;
        Self { api: Client::orchestrator(&berth), berth, model, replies }
    }

    /// Sets the first replies of every conversation from now on. Later replies are "Done."
    pub fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        *self.replies.lock() = Vec::from_iter(replies);
    }

    /// Replaces the agent that new sessions get.
    pub async fn agent(&self, agent: Value) {
        let agent = with(&agent, "agent_id", json!("default"));
        self.api.must("UpdateAgent", json!({ "agent": agent, "allow_missing": true })).await;
    }

    /// Creates a session, and returns its id.
    pub async fn session(&self) -> Value {
        self.api.must("CreateSession", json!({})).await["session"]["session_id"].take()
    }

    /// The response to a `RunTask` whose turn succeeds, or else why it did not.
    pub async fn run(&self, request: Value) -> Result<Value, String> {
        let answer = self.api.call("RunTask", request).await?;
        if answer["success"] == true { Ok(answer) } else { Err(answer.to_string()) }
    }

    /// Runs a new session's turn, in which the model gives these replies.
    pub async fn turn(&self, replies: impl IntoIterator<Item = Reply>) -> Result<Value, String> {
        self.script(replies);
        self.run(json!({ "task": "Go" })).await
    }

    /// The tool result that the model gets for this call.
    pub async fn tool(&self, name: &str, arguments: Value) -> Result<String, String> {
        self.turn([Reply::call(name, arguments)]).await.unwrap();
        let result = self.model.last_request().results()[0].clone();
        if result.is_error { Err(result.text) } else { Ok(result.text) }
    }

    /// Changes the database, to come near a limit that would take too long to reach.
    pub fn sql(&self, sql: &str) {
        let script =
            "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(sys.argv[2])";
        let file = self.berth.data_dir().join("berth.db");
        run(isolated(tool("python3")).args(["-c", script]).arg(file).arg(sql));
    }
}
