//! Tests memory on both databases. No turn here needs a sandbox.

mod api;
mod failures;
mod search;
mod turns;

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::memory_service_client::MemoryServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_tests::model::{Message, Model, Reply, Request};
use berth_tests::{Launch, Postgres, Service, isolated, run, tool};
use serde_json::Value;
use tonic::Status;

use crate::sessions::Chat;

const SEARCH: &str = "memory_search";
const SAVE: &str = "memory_save";
const FORGET: &str = "memory_forget";

/// Generates a SQLite test and a PostgreSQL test from each `async fn(Fixture)`.
macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Fixture::start(None).await).await;
            }

            #[tokio::test]
            async fn postgres() {
                let postgres = berth_tests::Postgres::start().await;
                super::$test(super::Fixture::start(Some(postgres)).await).await;
            }
        }
    )*};
}
use on_both_databases;

/// An orchestrator whose default agent has memory enabled and saves no summaries.
struct Fixture {
    berth: Service,
    model: Model,
    postgres: Option<Postgres>,
    key: Option<String>,
}

impl Fixture {
    async fn start(postgres: Option<Postgres>) -> Self {
        let model = Model::start(script).await;
        let mut launch = Launch::orchestrator_alone().model(&model).flag("lease", "3s");
        if let Some(postgres) = &postgres {
            launch = launch.flag("database", postgres.url());
        }
        let fixture = Self { berth: launch.start().await, model, postgres, key: None };
        fixture.configure(saving(SavePolicy::Never)).await.unwrap();
        fixture
    }

    /// Makes later calls as this tenant, and gives it the same default agent.
    async fn become_tenant(&mut self, tenant: &str) {
        let database = self.berth.flag("database").unwrap();
        let create = ["keys", "create", "--role=admin", "--tenant", tenant, "--database", database];
        self.key = Some(run(self.berth.sibling().args(create)));
        self.configure(saving(SavePolicy::Never)).await.unwrap();
    }

    fn chat(&self, session_id: &str) -> Chat {
        self.key.iter().fold(Chat::new(&self.berth, session_id), |chat, key| chat.with_key(key))
    }

    fn client(&self) -> MemoryServiceClient<Channel> {
        MemoryServiceClient::new(self.chat("").channel())
    }

    async fn configure(&self, memory: impl Into<Option<MemorySettings>>) -> Result<(), Status> {
        let agent =
            Agent { agent_id: "default".into(), memory: memory.into(), ..Default::default() };
        let request = UpdateAgentRequest { agent: Some(agent), allow_missing: true };
        AgentServiceClient::new(self.chat("").channel()).update_agent(request).await.map(drop)
    }

    async fn create(&self, request: CreateMemoryRequest) -> Result<Memory, Status> {
        Ok(self.client().create_memory(request).await?.into_inner().memory.unwrap())
    }

    async fn add(&self, identity: &str, text: &str) -> Memory {
        self.create(new_memory(identity, text)).await.unwrap()
    }

    async fn update(&self, memory_id: &str, text: &str) -> Result<Memory, Status> {
        let request = UpdateMemoryRequest { memory_id: memory_id.into(), text: text.into() };
        Ok(self.client().update_memory(request).await?.into_inner().memory.unwrap())
    }

    async fn delete(&self, memory_id: &str) -> Result<(), Status> {
        let request = DeleteMemoryRequest { memory_id: memory_id.into() };
        self.client().delete_memory(request).await.map(drop)
    }

    /// Lists the memories of every page.
    async fn list(&self, mut request: ListMemoriesRequest) -> Result<Vec<Memory>, Status> {
        let mut memories = Vec::new();
        loop {
            let page = self.client().list_memories(request.clone()).await?.into_inner();
            assert!(request.page_size == 0 || page.memories.len() as i32 <= request.page_size);
            memories.extend(page.memories);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(memories);
            }
        }
    }

    async fn texts(&self, identity: &str, query: &str) -> Vec<String> {
        let memories = self.list(listing(identity, query)).await.unwrap();
        memories.into_iter().map(|memory| memory.text).collect()
    }

    async fn set_profile(&self, identity: &str, text: &str) -> Result<(), Status> {
        let profile = Some(Profile { identity: identity.into(), text: text.into() });
        self.client().set_profile(SetProfileRequest { profile }).await.map(drop)
    }

    async fn profile(&self, identity: &str) -> Result<String, Status> {
        let answer =
            self.client().get_profile(GetProfileRequest { identity: identity.into() }).await;
        Ok(answer?.into_inner().profile.unwrap().text)
    }

    /// Runs a turn in a new session.
    async fn run(&self, user_id: &str, task: &str) -> RunTaskResponse {
        self.chat("").run_with(task_for(user_id, task)).await.unwrap()
    }

    /// Runs a turn that must succeed in a new session, and returns its memory diagnostics.
    async fn diagnostics(&self, user_id: &str, task: &str) -> MemoryDiagnostics {
        let answer = self.run(user_id, task).await;
        assert!(answer.success, "{answer:?}");
        answer.memory.unwrap()
    }

    /// Returns the tool's result, and whether it is an error.
    async fn call(&self, user_id: &str, tool: &str, arguments: Value) -> (String, bool) {
        self.diagnostics(user_id, &format!("!{tool} {arguments}")).await;
        let request = self.model.last_request();
        let result = request.results()[0];
        (result.text.clone(), result.is_error)
    }

    /// Those of `texts` that appear in the model's last request, in the order in which they appear.
    fn shown<'t>(&self, texts: &[&'t str]) -> Vec<&'t str> {
        let prompt = self.model.last_request().user_texts().join("\n");
        let mut shown = Vec::from_iter(texts.iter().copied().filter(|text| prompt.contains(text)));
        shown.sort_by_key(|text| prompt.find(text));
        shown
    }

    /// Changes the database directly, bypassing the orchestrator.
    fn sql(&self, sql: &str) {
        let script =
            "import sqlite3, sys; sqlite3.connect(sys.argv[1], 60).executescript(sys.argv[2])";
        let file = self.berth.data_dir().join("berth.db");
        match &self.postgres {
            Some(postgres) => postgres.query(sql),
            None => run(isolated(tool("python3")).args(["-c", script]).arg(file).arg(sql)),
        };
    }
}

/// A model script that makes the call in a task `!TOOL JSON` and answers with its result. It fails
/// the task `Fail`.
fn script(request: &Request) -> Reply {
    let asked = request.new_messages().iter().find_map(|message| match message {
        Message::Result(result) => Some(Reply::text(&result.text)),
        Message::User(task) if task == "Fail" => Some(Reply::error(400, "no")),
        Message::User(task) => {
            let (tool, arguments) = task.strip_prefix('!')?.split_once(' ')?;
            Some(Reply::empty().and_raw_call(tool, arguments))
        }
        _ => None,
    });
    asked.unwrap_or_else(|| Reply::text("Noted, with pleasure."))
}

fn saving(policy: SavePolicy) -> MemorySettings {
    MemorySettings { save: policy.into(), ..Default::default() }
}

fn new_memory(identity: &str, text: &str) -> CreateMemoryRequest {
    CreateMemoryRequest { identity: identity.into(), text: text.into(), ..Default::default() }
}

fn listing(identity: &str, query: &str) -> ListMemoriesRequest {
    ListMemoriesRequest { identity: identity.into(), query: query.into(), ..Default::default() }
}

fn task_for(user_id: &str, task: &str) -> RunTaskRequest {
    RunTaskRequest { user_id: user_id.into(), task: task.into(), ..Default::default() }
}
