//! The effects that place and start a session's sandbox.

use std::time::Duration;

use berth_api::sandbox::v1::{
    BootCause, CreateSandboxRequest, ExecRequest, RunPythonRequest, Sandbox,
};
use berth_api::v1::{Environment, SandboxPlaced};
use berth_machine::{Checkpoint, Location, Outcome, SandboxFault};
use tokio::time::{sleep, timeout};

use super::Job;
use crate::fleet::{CallError, DEPLOYMENT_LABEL, reason};
use crate::ids;

/// How long work that nobody should be kept waiting for may wait for a node.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn place(job: Job, checkpoint: Option<Checkpoint>) -> Outcome {
    match job
        .runtime
        .fleet
        .place(checkpoint.as_ref().map(|checkpoint| checkpoint.snapshot_store_id.as_str()))
        .await
    {
        Ok(node) => Outcome::Placed(SandboxPlaced {
            node: node.instance,
            sandbox_id: ids::mint(),
            snapshot_store_id: node.snapshot_store_id,
            snapshot_id: checkpoint.map(|checkpoint| checkpoint.snapshot_id).unwrap_or_default(),
        }),
        Err(error) => Outcome::NotStarted(SandboxFault::Broken(error)),
    }
}

pub fn blueprint(environment: Environment) -> CreateSandboxRequest {
    let Environment { image, resources, variables, network, setup, .. } = environment;
    CreateSandboxRequest { image, resources, variables, network, setup, ..Default::default() }
}

pub async fn create(job: Job, placed: SandboxPlaced, environment: Environment) -> Outcome {
    let labels = [(DEPLOYMENT_LABEL.into(), job.runtime.deployment.clone())].into();
    let (sandbox_id, snapshot_id) = (placed.sandbox_id.clone(), placed.snapshot_id.clone());
    let mut request =
        CreateSandboxRequest { sandbox_id, labels, snapshot_id, ..blueprint(environment) };
    if let Err(fault) = crate::secrets::provision(&job, &placed, &mut request).await {
        return Outcome::NotStarted(fault);
    }
    let fleet = &job.runtime.fleet;
    let created = job.call(&placed.node, request, |mut client, request| async move {
        client.create_sandbox(request).await
    });
    // Nothing is on this node yet, so there is no reason to wait long for it if another will do.
    let deserted = async {
        while timeout(PATIENCE, fleet.reach(&placed.node)).await.is_ok()
            || !fleet.has_refuge(&placed.node, &placed.snapshot_store_id)
        {
            sleep(Duration::from_secs(1)).await;
        }
    };
    let error = tokio::select! {
        created = created => match created {
            Ok(response) => return started(response.sandbox),
            Err(error) => error,
        },
        () = deserted => CallError::Away(format!("the sandbox service {:?} is not answering", placed.node)),
    };
    if error.reason().as_deref() == Some(reason::SNAPSHOT_NOT_FOUND) {
        return Outcome::NotStarted(SandboxFault::Broken(format!(
            "the session's last checkpoint is not in the snapshot store; put the store's backup back, or rewind to another turn: {}",
            error.message()
        )));
    }
    Outcome::NotStarted(job.placement_fault(&placed, &error))
}

pub async fn wake(job: Job, sandbox: Location) -> Outcome {
    let request = match job.wake_request(&sandbox.sandbox_id).await {
        Ok(request) => request,
        Err(fault) => return Outcome::NotStarted(fault),
    };
    let woken = job.call(&sandbox.node, request, |mut client, request| async move {
        client.wake_sandbox(request).await
    });
    match woken.await.map(|response| response.sandbox) {
        // Giving it up brings the files back from the last checkpoint.
        Ok(Some(woken)) if woken.boot_cause() == BootCause::FilesLost => {
            Outcome::NotStarted(SandboxFault::Gone("the sandbox's volumes were removed".into()))
        }
        Ok(woken) => started(woken),
        Err(error) => Outcome::NotStarted(job.fault(&sandbox, &error)),
    }
}

/// A sandbox holds only so many shells, so a sub-agent's end with it.
pub async fn leave(job: Job, sandbox: Location) -> Outcome {
    let (sandbox_id, name) = (sandbox.sandbox_id, job.shell.clone());
    let shell = ExecRequest {
        sandbox_id: sandbox_id.clone(),
        shell: name.clone(),
        command: "exit".into(),
        ..Default::default()
    };
    let python = RunPythonRequest {
        sandbox_id,
        interpreter: name,
        code: "__import__('os')._exit(0)".into(),
        ..Default::default()
    };
    let shell =
        job.call(&sandbox.node, shell, |mut client, shell| async move { client.exec(shell).await });
    let python = job.call(&sandbox.node, python, |mut client, python| async move {
        client.run_python(python).await
    });
    Outcome::Parked {
        confirmed: timeout(PATIENCE, futures::future::join(shell, python)).await.is_ok(),
        lost_paths: Vec::new(),
    }
}

fn started(sandbox: Option<Sandbox>) -> Outcome {
    Outcome::Started { boot_id: sandbox.unwrap_or_default().boot_id }
}

impl Job {
    /// What a failed call says about the sandbox. A node is given up only if there is another.
    pub fn fault(&self, sandbox: &Location, error: &CallError) -> SandboxFault {
        let is_gone = match error {
            CallError::Away(_) => {
                self.runtime.fleet.has_refuge(&sandbox.node, &sandbox.snapshot_store_id)
            }
            CallError::Refused(_) => error.reason().as_deref() == Some(reason::SANDBOX_NOT_FOUND),
        };
        if is_gone {
            SandboxFault::Gone(error.message())
        } else {
            SandboxFault::Broken(error.message())
        }
    }

    /// The same for a sandbox that is being made, which another node may have room for.
    pub fn placement_fault(&self, placed: &SandboxPlaced, error: &CallError) -> SandboxFault {
        if error.is_full_or_closed() {
            SandboxFault::Gone(error.message())
        } else {
            self.fault(&placed.into(), error)
        }
    }

    pub async fn cancelled_for(&self, grace: Duration) {
        self.cancel.cancelled().await;
        sleep(grace).await;
    }
}
