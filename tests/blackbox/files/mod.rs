//! Tests that Berth never deletes the only copy of a session's file.

mod activity;
mod bounds;
mod outages;
mod property;
mod resources;
mod saving;

use berth_api::v1::event::Kind;
use berth_api::v1::exec_response::Update;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{Launch, Proxy, S3, eventually};
use futures::TryStreamExt;
use tonic::{Status, Streaming};

use crate::sessions::{Chat, Stack, obey};

/// Both services, with a snapshot store that can be cut off.
struct Remote {
    stack: Stack,
    store: Proxy,
    _s3: S3,
}

impl Remote {
    async fn start(sandbox: Launch, flags: impl FnOnce(Launch) -> Launch) -> Self {
        let s3 = S3::start().await;
        let store = Proxy::to(s3.address()).await;
        let sandbox = sandbox
            .envs(s3.variables())
            .env("AWS_ENDPOINT", format!("http://{}", store.address()))
            .flag("snapshot-store", "s3://berth/snapshots");
        Self { stack: Stack::of(Model::start(obey).await, sandbox, flags).await, store, _s3: s3 }
    }
}

impl Chat {
    async fn start_exec(&self, command: &str) -> Streaming<ExecResponse> {
        let (session_id, command) = (self.id.clone(), command.into());
        let request = ExecRequest { session_id, command, ..Default::default() };
        self.workspace().exec(request).await.unwrap().into_inner()
    }

    /// Runs a client's command that must succeed, and returns its output.
    async fn sh(&self, command: &str) -> String {
        let updates: Vec<_> = self.start_exec(command).await.try_collect().await.unwrap();
        let Some(Update::Result(result)) = updates.last().and_then(|last| last.update.clone())
        else {
            panic!("no result: {updates:?}");
        };
        assert_eq!(result.exit_code, 0, "{result:?}");
        result.stdout.trim().into()
    }

    async fn fork_at(&self, turn: Option<i32>) -> Result<Chat, Status> {
        let request =
            ForkSessionRequest { session_id: self.id.clone(), turn, ..Default::default() };
        let mut fork = self.clone();
        fork.id =
            self.client().fork_session(request).await?.into_inner().session.unwrap().session_id;
        Ok(fork)
    }

    /// Returns the sequence number that undoes the rewind.
    async fn rewind_to(&self, turn: i32) -> Result<i64, Status> {
        self.rewind_by(RewindRequest { turn: Some(turn), ..Default::default() }).await
    }

    async fn undo_rewind(&self, undo_sequence: i64) -> Result<i64, Status> {
        self.rewind_by(RewindRequest { undo_sequence, ..Default::default() }).await
    }

    async fn rewind_by(&self, request: RewindRequest) -> Result<i64, Status> {
        let request = RewindRequest { session_id: self.id.clone(), ..request };
        Ok(self.client().rewind(request).await?.into_inner().sequence)
    }

    async fn checkpoints(&self) -> Vec<CheckpointFinished> {
        self.logged(|kind| match kind {
            Kind::CheckpointFinished(finished) => Some(finished),
            _ => None,
        })
        .await
    }

    async fn until_parked(&self) {
        let is_parked = async || self.get().await.sandbox.is_some_and(|sandbox| !sandbox.running);
        eventually("the sandbox to be parked", async || is_parked().await.then_some(())).await;
    }

    async fn until_released(&self) {
        let is_released = async || self.get().await.sandbox.is_none().then_some(());
        eventually("the sandbox to be given up", is_released).await;
    }

    /// Starts a background job that writes `text` to `name` after the turn's checkpoint, and waits
    /// for the write. The session is not told of it.
    async fn write_in_background(&self, stack: &Stack, name: &str, text: &str) {
        let job =
            format!("until rm /tmp/go; do sleep 0.05; done; echo {text} > {name}; touch /tmp/done");
        self.run(&format!("$ ({job}) > /dev/null 2>&1 &")).await.unwrap();
        let sandbox = stack.sandbox.sandbox(&self.get().await.sandbox.unwrap().sandbox_id);
        sandbox.sh("touch /tmp/go; until rm /tmp/done 2> /dev/null; do sleep 0.05; done").await;
    }
}
