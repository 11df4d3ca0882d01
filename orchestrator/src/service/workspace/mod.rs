//! A client's way into a session's sandbox. The session starts the sandbox; the bytes then flow
//! straight to its service. Meanwhile a hold keeps the sandbox there, and its end tells the session
//! of changes, so that it checkpoints them.

mod add;
mod exec;
mod transfer;

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{SessionSandbox, UploadedFile};
use berth_machine::{
    ChangeWorkspace, Command, HOLD_LIFETIME, HoldWorkspace, OpenWorkspace, Rejection,
    ReleaseWorkspace,
};
use berth_shared::status::with_reason;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tonic::{Code, Status};

pub use self::add::{NewFile, add};
pub use self::exec::exec;
pub use self::transfer::{download, upload};
use super::{Api, Result, errors, sessions};
use crate::fleet::Client;
use crate::ids::{self, SessionKey};
use crate::service::access::Caller;

const NODE_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Dropping it closes it, in the background.
pub struct Workspace {
    session: SessionKey,
    pub sandbox_id: String,
    pub client: Client,
    uploaded_files: oneshot::Sender<Vec<UploadedFile>>,
    holder: JoinHandle<Result<()>>,
}

/// Takes, renews and ends one hold, in a task that outlives a caller who hangs up.
struct Holder {
    api: Api,
    session: SessionKey,
    hold: HoldWorkspace,
}

impl Workspace {
    async fn open(api: &Api, caller: &Caller, session_id: &str, access: Access) -> Result<Self> {
        Self::of(api, sessions::find(api, &caller.tenant, session_id).await?.key, access).await
    }

    pub async fn of(api: &Api, session: SessionKey, access: Access) -> Result<Self> {
        let hold = HoldWorkspace { hold_id: ids::mint(), writes: access == Access::Write };
        let holder = Holder { api: api.clone(), session: session.clone(), hold };
        let (opened, sandbox) = oneshot::channel();
        let (uploaded_files, closed) = oneshot::channel();
        let holder = tokio::spawn(holder.run(opened, closed));
        let (sandbox_id, client) = sandbox.await.map_err(internal)??;
        Ok(Self { session, sandbox_id, client, uploaded_files, holder })
    }

    /// Returns once the session knows, so that the client's next call does not find it busy.
    pub async fn close(self, uploaded_files: Vec<UploadedFile>) -> Result<()> {
        drop(self.uploaded_files.send(uploaded_files));
        self.holder.await.map_err(internal)?
    }
}

impl Holder {
    async fn run(
        self,
        opened: oneshot::Sender<Result<(String, Client)>>,
        closed: oneshot::Receiver<Vec<UploadedFile>>,
    ) -> Result<()> {
        let (sandbox_id, client) = match self.renewing(self.open()).await {
            Ok(sandbox) => sandbox,
            Err(status) => {
                // A refusal for overload came before any hold, and must stay cheap.
                if status.code() != Code::ResourceExhausted {
                    drop(self.release().await);
                }
                drop(opened.send(Err(status)));
                return Ok(());
            }
        };
        drop(opened.send(Ok((sandbox_id.clone(), client))));
        let uploaded_files = self.renewing(closed).await.unwrap_or_default();
        if !self.hold.writes {
            return self.release().await;
        }
        let hold_id = self.hold.hold_id.clone();
        let change = ChangeWorkspace { sandbox_id, hold_id, uploaded_files };
        let changed = self.send(Command::ChangeWorkspace(change)).await;
        if changed.is_err() {
            drop(self.release().await);
        }
        changed
    }

    /// Renews the hold until `work` ends. No renewal is cut short, so none can follow the release.
    async fn renewing<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(HOLD_LIFETIME / 3, &mut work).await {
                Ok(done) => return done,
                Err(_) => drop(self.send(Command::HoldWorkspace(self.hold.clone())).await),
            }
        }
    }

    async fn open(&self) -> Result<(String, Client)> {
        let SessionSandbox { node, sandbox_id, .. } = loop {
            if let Some(sandbox) = self.request_sandbox().await? {
                break sandbox;
            }
        };
        let client =
            timeout(NODE_WAIT, self.api.runtime.fleet.reach_alone(&node)).await.map_err(|_| {
                let message = format!("the sandbox service {node:?} is not answering");
                with_reason(Code::Unavailable, "SANDBOX_UNAVAILABLE", message)
            })?;
        Ok((sandbox_id, client))
    }

    /// `None` if the sandbox was lost again before it could be used.
    async fn request_sandbox(&self) -> Result<Option<SessionSandbox>> {
        let open = Command::OpenWorkspace(OpenWorkspace { hold: Some(self.hold.clone()) });
        let mut submitted = self.api.submit(&self.session, ids::mint(), open).await?;
        let started = submitted.event(|kind| match kind {
            Kind::SandboxReady(_) => Some(Ok(())),
            Kind::SandboxFailed(failed) => {
                Some(Err(with_reason(Code::FailedPrecondition, "SANDBOX_FAILED", failed.error)))
            }
            Kind::SessionClosed(_) => Some(Err(errors::rejected(Rejection::Closed))),
            _ => None,
        });
        started.await??;
        Ok(self.api.store().summary(&self.session.id).await?.sandbox)
    }

    async fn release(&self) -> Result<()> {
        let hold_id = self.hold.hold_id.clone();
        self.send(Command::ReleaseWorkspace(ReleaseWorkspace { hold_id })).await
    }

    async fn send(&self, command: Command) -> Result<()> {
        self.api.command(&self.session, command).await.map(drop)
    }
}

fn internal(error: impl std::error::Error) -> Status {
    Status::internal(error.to_string())
}
