//! A test client for one session of the orchestrator.

use berth_api::v1::event::Kind;
use berth_api::v1::session_service_client::SessionServiceClient;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::workspace_service_client::WorkspaceServiceClient;
use berth_api::v1::*;
use berth_shared::client::{Channel, Connector, Credentials};
use berth_tests::{Service, WAIT_TIMEOUT, eventually};
use futures::TryStreamExt;
use tokio::time::timeout;
use tonic::{Status, Streaming};

/// Each call has a new connection, so a `Chat` survives its server's restarts. A method that
/// returns no `Result` panics if its call fails.
#[derive(Clone)]
pub struct Chat {
    url: String,
    key: Option<String>,
    pub id: String,
}

/// An open `StreamEvents` call.
pub struct Watcher(pub Streaming<StreamEventsResponse>);

impl Chat {
    /// A handle on a session, which need not exist.
    pub fn new(berth: &Service, session_id: &str) -> Self {
        Self { url: berth.url(), key: None, id: session_id.into() }
    }

    pub fn with_key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn channel(&self) -> Channel {
        let credentials = Credentials { token: self.key.clone(), ..Default::default() };
        Connector::new(&credentials).unwrap().channel(&self.url).unwrap()
    }

    pub fn client(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.channel())
    }

    pub fn workspace(&self) -> WorkspaceServiceClient<Channel> {
        WorkspaceServiceClient::new(self.channel())
    }

    pub async fn create(self) -> Self {
        self.try_create().await.unwrap();
        self
    }

    pub async fn try_create(&self) -> Result<Session, Status> {
        let request = CreateSessionRequest { session_id: self.id.clone(), ..Default::default() };
        Ok(self.client().create_session(request).await?.into_inner().session.unwrap())
    }

    pub async fn get(&self) -> Session {
        self.try_get().await.unwrap()
    }

    pub async fn try_get(&self) -> Result<Session, Status> {
        let request = GetSessionRequest { session_id: self.id.clone(), ..Default::default() };
        Ok(self.client().get_session(request).await?.into_inner().session.unwrap())
    }

    pub async fn archive(&self) -> Result<Session, Status> {
        let request = ArchiveSessionRequest { session_id: self.id.clone() };
        Ok(self.client().archive_session(request).await?.into_inner().session.unwrap())
    }

    pub async fn delete(&self) {
        let request = DeleteSessionRequest { session_id: self.id.clone() };
        self.client().delete_session(request).await.unwrap();
    }

    /// Runs a turn that must succeed, and returns its output.
    pub async fn ask(&self, task: &str) -> String {
        let answer = self.run(task).await.unwrap();
        assert!(answer.success, "{answer:?}");
        answer.output
    }

    pub async fn run(&self, task: &str) -> Result<RunTaskResponse, Status> {
        self.run_as("", task).await
    }

    pub async fn run_as(&self, request_id: &str, task: &str) -> Result<RunTaskResponse, Status> {
        let (request_id, task) = (request_id.into(), task.into());
        self.run_with(RunTaskRequest { request_id, task, ..Default::default() }).await
    }

    pub async fn run_with(&self, request: RunTaskRequest) -> Result<RunTaskResponse, Status> {
        let request = RunTaskRequest { session_id: self.id.clone(), ..request };
        let answer = timeout(WAIT_TIMEOUT, self.client().run_task(request)).await;
        Ok(answer.expect("the turn ends")?.into_inner())
    }

    /// Queues a turn without waiting for it.
    pub async fn send(&self, text: &str) -> InboxMessage {
        self.try_send("", text, Delivery::NextTurn).await.unwrap()
    }

    pub async fn try_send(
        &self,
        request_id: &str,
        text: &str,
        delivery: Delivery,
    ) -> Result<InboxMessage, Status> {
        let request = SendMessageRequest {
            session_id: self.id.clone(),
            request_id: request_id.into(),
            text: text.into(),
            delivery: delivery.into(),
            ..Default::default()
        };
        Ok(self.client().send_message(request).await?.into_inner().message.unwrap())
    }

    pub async fn interrupt(&self) -> Option<TurnResult> {
        let request = InterruptRequest { session_id: self.id.clone(), ..Default::default() };
        self.client().interrupt(request).await.unwrap().into_inner().result
    }

    /// The whole log, which must have no gap.
    pub async fn events(&self) -> Vec<Event> {
        let (mut client, mut events) = (self.client(), Vec::new());
        let mut request = ListEventsRequest { session_id: self.id.clone(), ..Default::default() };
        loop {
            let page = client.list_events(request.clone()).await.unwrap().into_inner();
            events.extend(page.events);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                assert!(events.iter().map(|event| event.sequence).eq(1..=events.len() as i64));
                return events;
            }
        }
    }

    /// The values that `pick` extracts from the log's events.
    pub async fn logged<T>(&self, pick: impl Fn(Kind) -> Option<T>) -> Vec<T> {
        self.events().await.into_iter().filter_map(|event| pick(event.kind?)).collect()
    }

    /// Waits for the first event from which `pick` extracts a value.
    pub async fn until<T>(&self, what: &str, pick: impl Fn(Kind) -> Option<T>) -> T {
        eventually(what, async || self.logged(&pick).await.into_iter().next()).await
    }

    /// Waits for this turn's end.
    pub async fn turn(&self, number: i32) -> TurnResult {
        self.until(&format!("turn {number} to end"), |kind| match kind {
            Kind::TurnEnded(result) if result.turn == number => Some(result),
            _ => None,
        })
        .await
    }

    /// The `outcome` field of each tool result.
    pub async fn outcomes(&self) -> Vec<ToolOutcome> {
        self.logged(|kind| match kind {
            Kind::ToolCallFinished(finished) => Some(finished.outcome()),
            _ => None,
        })
        .await
    }

    pub async fn watch(&self, after_sequence: i64) -> Watcher {
        let session_id = self.id.clone();
        let request = StreamEventsRequest { session_id, after_sequence, ..Default::default() };
        Watcher(self.client().stream_events(request).await.unwrap().into_inner())
    }

    pub async fn upload(&self, path: &str, data: &[u8]) -> Result<i64, Status> {
        let piece = |data: &[u8]| UploadRequest {
            session_id: self.id.clone(),
            path: path.into(),
            data: data.to_vec().into(),
            ..Default::default()
        };
        let pieces = futures::stream::iter(Vec::from_iter(data.chunks(1 << 20).map(piece)));
        Ok(self.workspace().upload(pieces).await?.into_inner().size_bytes)
    }

    pub async fn download(&self, path: &str) -> Result<Vec<u8>, Status> {
        let (session_id, path) = (self.id.clone(), path.into());
        let request = DownloadRequest { session_id, path, ..Default::default() };
        let pieces = self.workspace().download(request).await?.into_inner();
        pieces.map_ok(|piece| piece.data.to_vec()).try_concat().await
    }
}

impl Watcher {
    pub async fn next(&mut self) -> Result<Update, Status> {
        let response = timeout(WAIT_TIMEOUT, self.0.message()).await.expect("something happens")?;
        Ok(response.expect("the stream ends only with an error").update.unwrap())
    }

    /// Skips events, and returns the next live output.
    pub async fn delta(&mut self) -> delta::Content {
        loop {
            if let Update::Delta(delta) = self.next().await.unwrap() {
                return delta.content.unwrap();
            }
        }
    }

    /// The events up to the next end of a turn.
    pub async fn rest_of_turn(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while !matches!(events.last(), Some(Event { kind: Some(Kind::TurnEnded(_)), .. })) {
            if let Update::Event(event) = self.next().await.unwrap() {
                events.push(event);
            }
        }
        events
    }

    /// Skips updates, and returns the status that ends the stream.
    pub async fn end(mut self) -> Result<(), Status> {
        loop {
            self.next().await?;
        }
    }
}
