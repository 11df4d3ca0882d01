//! The sandbox service's part in a scenario. Unless a test pauses it, it places, starts,
//! checkpoints and parks the session's sandbox at once, and never fails. A survey finds nothing.

use super::*;
use crate::{ChangeWorkspace, Command, IdleSince, SandboxFault, Saved};

impl Scenario {
    /// From now on, the sandbox's work stays pending until the test ends it.
    pub fn pause_sandbox(&mut self) -> &mut Self {
        self.is_sandbox_paused = true;
        self
    }

    pub fn resume_sandbox(&mut self) -> &mut Self {
        self.is_sandbox_paused = false;
        self.commit(Vec::new());
        self
    }

    #[track_caller]
    pub fn fail_to_start_sandbox(&mut self, fault: SandboxFault) -> &mut Self {
        self.finish(Kind::SandboxRequested, EffectResult::NotStarted(fault))
    }

    #[track_caller]
    pub fn end_checkpoint(&mut self, result: Result<Saved, SandboxFault>) -> &mut Self {
        self.finish(Kind::CheckpointStarted, EffectResult::Checkpointed(result))
    }

    /// A whole turn that runs one command, and so ends with a checkpoint.
    #[track_caller]
    pub fn turn_with_command(&mut self, request: &str) -> &mut Self {
        self.send(request).call_bash("make").tool_returns("ok").reply("Done.")
    }

    /// The sweeper finds the session idle.
    #[track_caller]
    pub fn park(&mut self) -> &mut Self {
        self.command(Command::Park(IdleSince { micros: self.now.0 }))
    }

    /// A client writes these files to the session's sandbox.
    #[track_caller]
    pub fn upload(&mut self, paths: &[&str]) -> &mut Self {
        let file = |path: &&str| UploadedFile { path: path.to_string(), ..Default::default() };
        self.command(Command::ChangeWorkspace(ChangeWorkspace {
            sandbox_id: self.last(Kind::SandboxPlaced).sandbox_id,
            hold_id: String::new(),
            uploaded_files: paths.iter().map(file).collect(),
            interim: false,
        }))
    }

    /// The snapshot that the latest checkpoint stored.
    #[track_caller]
    pub fn last_snapshot(&self) -> String {
        self.last(Kind::CheckpointFinished).snapshot_id
    }

    pub(super) fn next_sandbox_answer(&self) -> Option<Input> {
        if self.is_sandbox_paused {
            return None;
        }
        self.state.pending().into_iter().find_map(|(id, effect)| {
            let result = match (self.start_of(id), effect.work) {
                (Kind::SandboxRequested(_), Work::PlaceSandbox { checkpoint }) => {
                    EffectResult::Placed(SandboxPlaced {
                        node: "node".into(),
                        sandbox_id: format!("sandbox-{}", id.0),
                        snapshot_store_id: "store".into(),
                        snapshot_id: checkpoint.unwrap_or_default().snapshot_id,
                    })
                }
                (_, Work::CreateSandbox(_) | Work::WakeSandbox(_)) => {
                    started(&format!("boot-{}", id.0))
                }
                (Kind::SandboxParking(_), _) => {
                    EffectResult::Parked { confirmed: true, lost_paths: Vec::new() }
                }
                (Kind::CheckpointStarted(_), _) => EffectResult::Checkpointed(Ok(Saved::default())),
                (Kind::SurveyStarted(_), work) => work.failure("nothing is simulated".into())?,
                _ => return None,
            };
            Some(Input::Result(id, result))
        })
    }
}

pub fn started(boot_id: &str) -> EffectResult {
    EffectResult::Started(SandboxReady { boot_id: boot_id.into(), ..Default::default() })
}
