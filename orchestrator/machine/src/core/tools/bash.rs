//! The arguments of `bash`. A call either starts a command, or acts on a job that is running.
//!
//! Text for a job's input goes in `command`, so every gate that judges commands judges it too.

use berth_api::v1::ToolOverride;
use serde::Deserialize;
use serde_json::Value;

use super::arguments::{self, ArgumentError, Object};

/// The arguments that say how a command starts.
const START: [&str; 5] = ["command", "workdir", "restart", "run_in_background", "tty"];

/// Some models fill in every argument, so an empty text, `false` and job 0 count as absent.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct BashCall {
    pub command: Option<String>,
    pub workdir: Option<String>,
    pub restart: Option<bool>,
    pub run_in_background: Option<bool>,
    pub tty: Option<bool>,
    pub timeout_ms: Option<u64>,
    pub wait_ms: Option<u64>,
    pub job: Option<i32>,
    pub action: Option<JobAction>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobAction {
    #[default]
    Wait,
    Type,
    CloseInput,
    Stop,
}

impl BashCall {
    pub fn command(&self) -> &str {
        self.command.as_deref().unwrap_or_default()
    }

    pub fn workdir(&self) -> &str {
        self.workdir.as_deref().unwrap_or_default()
    }

    pub fn restarts(&self) -> bool {
        self.restart == Some(true)
    }

    /// A program that needs a terminal usually waits for input, so it starts as a job.
    pub fn is_background(&self) -> bool {
        self.run_in_background == Some(true) || self.has_tty()
    }

    pub fn has_tty(&self) -> bool {
        self.tty == Some(true)
    }

    pub fn job(&self) -> Option<i32> {
        self.job.filter(|number| *number != 0)
    }

    pub fn action(&self) -> JobAction {
        self.action.unwrap_or_default()
    }

    pub fn uses_input(&self) -> bool {
        matches!(self.action(), JobAction::Type | JobAction::CloseInput)
    }

    /// What to write to the job. It is whole lines, so that no command can pass a gate in pieces.
    pub fn input(&self) -> String {
        let text = self.command();
        let only_closes = text.is_empty() && self.action() == JobAction::CloseInput;
        if only_closes || text.ends_with('\n') { text.into() } else { format!("{text}\n") }
    }

    pub(super) fn check(&self) -> Result<(), ArgumentError> {
        let problem = if self.job().is_some() { self.job_problem() } else { self.start_problem() };
        problem.map_or(Ok(()), |rule| Err(ArgumentError::Rule(rule)))
    }

    fn start_problem(&self) -> Option<&'static str> {
        if self.action() != JobAction::Wait {
            Some("bash: `action` needs `job`, the number that the command's result gave")
        } else if self.command.is_none() && !self.restarts() {
            Some("bash: missing field `command`; give a command to run, or a `job` to wait for")
        } else if self.restarts() && self.is_background() {
            Some("bash: use `restart` in one call, and `run_in_background` or `tty` in the next")
        } else {
            None
        }
    }

    fn job_problem(&self) -> Option<&'static str> {
        if !self.workdir().is_empty() || self.restarts() || self.is_background() {
            Some(
                "bash: `workdir`, `restart`, `run_in_background` and `tty` do not go with `job`; \
                 drop them",
            )
        } else if self.action() == JobAction::Type && self.command.is_none() {
            Some("bash: missing field `command`; put the text to type in it")
        } else if !self.uses_input() && !self.command().is_empty() {
            Some(
                "bash: to type `command` into the job, set `action` to \"type\"; otherwise give \
                 either `command` or `job`",
            )
        } else {
            None
        }
    }
}

/// Removes the pins that say how a command starts from a call about a job, which they would make
/// invalid. Nothing can then be typed under a pinned `command`.
pub(super) fn unpin_for_job(arguments: &mut Object, settings: &ToolOverride) {
    if arguments.get("job").is_some_and(|job| !job.is_null() && *job != 0) {
        let pinned = arguments::parse(&settings.pinned_arguments_json).unwrap_or_default();
        arguments.retain(|name, _| !(START.contains(&name.as_str()) && pinned.contains_key(name)));
    }
}

/// Spells out that `tty` starts a job, so that rules about `run_in_background` cover it.
pub(super) fn imply_background(arguments: &mut Object, settings: &ToolOverride) {
    if arguments.get("tty").is_some_and(|tty| *tty == true) {
        let pinned = arguments::parse(&settings.pinned_arguments_json).unwrap_or_default();
        if !pinned.contains_key("run_in_background") {
            arguments.insert("run_in_background".into(), true.into());
        }
    }
}

/// A pinned command would mean something else in a folder that the model chooses, and `tty`
/// must not start a job where those are pinned off.
pub(super) fn check_pins(arguments: &Value, settings: &ToolOverride) -> Result<(), ArgumentError> {
    if arguments["tty"] == true && arguments["run_in_background"] != true {
        return Err(ArgumentError::Rule(
            "bash: `tty` starts a job, which is turned off; drop `tty`",
        ));
    }
    if arguments["workdir"].as_str().is_none_or(str::is_empty) {
        return Ok(());
    }
    let pinned = arguments::parse(&settings.pinned_arguments_json).unwrap_or_default();
    if pinned.contains_key("command") && !pinned.contains_key("workdir") {
        return Err(ArgumentError::Rule("bash: this command's folder is fixed; drop `workdir`"));
    }
    Ok(())
}
