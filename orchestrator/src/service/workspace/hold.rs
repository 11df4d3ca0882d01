//! Opening and closing a session's workspace.
//!
//! An open workspace has a hold on the sandbox. A background task takes, renews and ends the hold, so
//! the session learns of changes even if the caller disconnects.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{Session, SessionSandbox, UploadedFile};
use berth_machine::{ChangeWorkspace, Command, HoldWorkspace, OpenWorkspace, ReleaseWorkspace};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::fleet::{self, Client};
use crate::ids::{self, SessionKey};
use crate::service::error::SandboxOutage;
use crate::service::sessions::checkpoints;
use crate::service::{Error, Result, Service, inbox};

pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// A hold that is older than this takes longer to expire if its replica dies.
const LONG_AFTER: Duration = Duration::from_secs(600);

/// What a workspace is opened for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
    /// A command may write files, and needs the session's secrets in its environment.
    RunCommand,
}

/// An open workspace. Dropping it closes it in the background.
pub struct Workspace {
    pub session: SessionKey,
    pub node: String,
    pub sandbox_id: String,
    pub client: Client,
    uploaded_files: oneshot::Sender<Vec<UploadedFile>>,
    hold_task: JoinHandle<Result<()>>,
}

struct Hold {
    service: Service,
    session: SessionKey,
    request: HoldWorkspace,
}

impl Workspace {
    /// Returns once the sandbox is running and ready for `purpose`.
    pub async fn open(service: &Service, session: SessionKey, purpose: Purpose) -> Result<Self> {
        let request = HoldWorkspace {
            hold_id: ids::generate(),
            writes: purpose != Purpose::Read,
            is_long: false,
        };
        let hold = Hold { service: service.clone(), session: session.clone(), request };
        let (opened, sandbox) = oneshot::channel();
        let (uploaded_files, closed) = oneshot::channel();
        let hold_task = tokio::spawn(hold.run(opened, closed));
        let (SessionSandbox { node, sandbox_id, .. }, client) =
            sandbox.await.map_err(Error::task_failed)??;
        let mut workspace = Self { session, node, sandbox_id, client, uploaded_files, hold_task };
        if purpose == Purpose::RunCommand {
            workspace.supply_secrets(service).await?;
        }
        Ok(workspace)
    }

    /// A sandbox loses its secrets when it restarts, which the session may not have noticed.
    async fn supply_secrets(&mut self, service: &Service) -> Result<()> {
        let wake = service.secrets.wake_request(&self.session, &self.sandbox_id).await?;
        if wake.secrets.is_some() {
            let wake = fleet::request(&self.session.tenant, wake);
            self.client.wake_sandbox(wake).await.map_err(Error::Sandbox)?;
        }
        Ok(())
    }

    /// Returns once the session has ended the hold, so that the client's next call does not find it
    /// busy.
    pub async fn close(self, uploaded_files: Vec<UploadedFile>) -> Result<()> {
        drop(self.uploaded_files.send(uploaded_files));
        self.hold_task.await.map_err(Error::task_failed)?
    }
}

impl Hold {
    /// Reports the sandbox on `opened`, and keeps it until `closed` is sent or dropped.
    async fn run(
        self,
        opened: oneshot::Sender<Result<(SessionSandbox, Client)>>,
        closed: oneshot::Receiver<Vec<UploadedFile>>,
    ) -> Result<()> {
        let (sandbox, client) = match self.renew_during(self.connect()).await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                // An overloaded replica took no hold, and its refusal must stay cheap.
                if !error.is_overload() {
                    drop(self.release().await);
                }
                drop(opened.send(Err(error)));
                return Ok(());
            }
        };
        let sandbox_id = sandbox.sandbox_id.clone();
        drop(opened.send(Ok((sandbox, client))));
        let uploaded_files = self.renew_during(closed).await.unwrap_or_default();
        if !self.request.writes {
            return self.release().await;
        }
        let hold_id = self.request.hold_id.clone();
        let change = ChangeWorkspace { sandbox_id, hold_id, uploaded_files, interim: false };
        let changed = self.send(Command::ChangeWorkspace(change)).await;
        if changed.is_err() {
            drop(self.release().await);
        }
        changed
    }

    /// Renews the hold until `work` ends. A renewal is never cancelled, so none can arrive after the
    /// release.
    async fn renew_during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let (began, mut request) = (Instant::now(), self.request.clone());
        let mut interval = request.lifetime() / 3;
        loop {
            if let Ok(done) = timeout(interval, &mut work).await {
                return done;
            }
            request.is_long = began.elapsed() >= LONG_AFTER;
            let is_renewed = self.send(Command::HoldWorkspace(request.clone())).await.is_ok();
            interval = if is_renewed { request.lifetime() } else { self.request.lifetime() } / 3;
        }
    }

    /// Returns the running sandbox, and a client for its node.
    async fn connect(&self) -> Result<(SessionSandbox, Client)> {
        let sandbox = loop {
            if let Some(sandbox) = self.request_sandbox().await? {
                break sandbox;
            }
        };
        let client = connect(&self.service, sandbox.node.clone()).await?;
        Ok((sandbox, client))
    }

    /// `None` if it must be asked for again: it was lost before it could be used, or a stopped turn's
    /// files had to be saved first.
    async fn request_sandbox(&self) -> Result<Option<SessionSandbox>> {
        let open = Command::OpenWorkspace(OpenWorkspace { hold: Some(self.request.clone()) });
        let mut submitted =
            inbox::submit(&self.service, &self.session, ids::generate(), open).await?;
        let started = submitted.event(|kind| match kind {
            Kind::SandboxReady(_) => Some(Ok(())),
            Kind::SandboxFailed(failed) => Some(Err(Error::SandboxFailed(failed.error))),
            Kind::SessionClosed(_) => Some(Err(Error::SessionClosed)),
            _ => None,
        });
        match started.await {
            Err(Error::TurnRunning) => {
                checkpoints::wait_for_present(&self.service, &self.session).await?;
                return Ok(None);
            }
            started => started??,
        }
        Ok(self.service.store.sessions().summary(&self.session.id).await?.sandbox)
    }

    async fn release(&self) -> Result<()> {
        let hold_id = self.request.hold_id.clone();
        self.send(Command::ReleaseWorkspace(ReleaseWorkspace { hold_id })).await
    }

    async fn send(&self, command: Command) -> Result<()> {
        inbox::send(&self.service, &self.session, command).await.map(drop)
    }
}

/// A connection of its own to the node, for a stream that moves at a client's pace.
pub async fn connect(service: &Service, node: String) -> Result<Client> {
    let client = timeout(NODE_TIMEOUT, service.fleet.reach_alone(&node)).await;
    Ok(client.map_err(|_| SandboxOutage::Connecting { node })?)
}

/// The id of the session's sandbox and a client for its node, with no hold. `None` unless it is
/// running.
pub async fn running_sandbox(
    service: &Service,
    session: Session,
) -> Result<Option<(String, Client)>> {
    let Some(SessionSandbox { node, sandbox_id, running: true }) = session.sandbox else {
        return Ok(None);
    };
    let client = timeout(NODE_TIMEOUT, service.fleet.reach(&node)).await;
    Ok(Some((sandbox_id, client.map_err(|_| SandboxOutage::Connecting { node })?)))
}
