//! Looks at a session's sandbox, so that the model can be told where it is. A survey that fails
//! costs the model only that knowledge, and the next one makes up for it.

use std::time::Duration;

use berth_api::sandbox::v1::{
    ExecRequest, GetSandboxRequest, ProjectFile, ReadProjectFilesRequest, Resources,
};
use berth_api::v1::{InstructionFile, SurveyFinished};
use berth_machine::features::surroundings::{Work, WorkResult};
use berth_machine::tools::clip;
use berth_machine::{CallEnd, EffectResult, Location};
use berth_shared::duration;
use bytesize::ByteSize;
use tokio::time::timeout;

use super::SandboxClient;
use crate::effects::Job;
use crate::fleet::CallError;

const INSTRUCTION_FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const SHELL: &str = "berth-survey";
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(3);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SYSTEM_CHARACTERS: usize = 2_000;

pub struct Surveys {
    sandboxes: SandboxClient,
}

impl Surveys {
    pub fn new(sandboxes: &SandboxClient) -> Self {
        Self { sandboxes: sandboxes.clone() }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        self.survey(job, &work).await.into()
    }

    /// Adds a survey to the result of a tool call that ran.
    pub async fn follow(
        &self,
        job: &Job,
        result: EffectResult,
        work: Option<Work>,
    ) -> EffectResult {
        let has_run = matches!(
            result,
            EffectResult::ToolEnded { end: CallEnd::Ran(_) | CallEnd::Yielded { .. }, fault: None }
        );
        let Some(work) = work.filter(|_| has_run) else { return result };
        tokio::select! {
            biased;
            () = job.cancel.cancelled() => result,
            survey = self.survey(job, &work) => result.with_finding(survey),
        }
    }

    async fn survey(&self, job: &Job, work: &Work) -> WorkResult {
        let error = match timeout(SURVEY_TIMEOUT, self.look(job, work)).await {
            Ok(Ok(survey)) => return WorkResult(survey),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the sandbox did not answer in time".into(),
        };
        WorkResult(SurveyFinished { error, ..Default::default() })
    }

    async fn look(&self, job: &Job, work: &Work) -> Result<SurveyFinished, CallError> {
        let mut survey = SurveyFinished::default();
        for (name, hosts) in job.secrets.variables(&job.token_names) {
            survey.secret_names.push(name.clone());
            if !hosts.is_empty() {
                let url = |it: &String| {
                    if it.contains("://") { it.clone() } else { format!("https://{it}") }
                };
                survey
                    .secret_hosts
                    .insert(name.clone(), Vec::from_iter(hosts.iter().map(url)).join(", "));
            }
        }
        let Some(sandbox) = &work.sandbox else { return Ok(survey) };
        if work.reads_instructions {
            survey.instructions = self.instructions(job, sandbox, work).await?;
        }
        if work.describes_system {
            survey.system = self.system(job, sandbox).await?;
        }
        Ok(survey)
    }

    async fn instructions(
        &self,
        job: &Job,
        sandbox: &Location,
        work: &Work,
    ) -> Result<Vec<InstructionFile>, CallError> {
        let known_folders = work.known_files.iter().filter_map(|path| path.rsplit_once('/'));
        let known_folders = known_folders.map(|(folder, _)| folder.to_owned());
        let request = ReadProjectFilesRequest {
            sandbox_id: sandbox.sandbox_id.clone(),
            names: INSTRUCTION_FILES.map(String::from).into(),
            // The new places come first, so that at the limit it is an old file that makes way.
            paths: work.places.iter().cloned().chain(known_folders).collect(),
            shell: job.shell(),
        };
        let found = self.sandboxes.fleet().call(&sandbox.node, |mut client| {
            let request = job.request(request.clone());
            async move { client.read_project_files(request).await }
        });
        let mut files = Vec::from_iter(found.await?.into_inner().files.into_iter().map(decode));
        for path in &work.known_files {
            if files.iter().all(|file| file.path != *path) {
                files.push(InstructionFile { path: path.clone(), text: String::new() });
            }
        }
        Ok(files)
    }

    async fn system(&self, job: &Job, sandbox: &Location) -> Result<String, CallError> {
        let sandbox_id = sandbox.sandbox_id.clone();
        let script = ExecRequest {
            sandbox_id: sandbox_id.clone(),
            shell: SHELL.into(),
            command: include_str!("survey.sh").into(),
            timeout: Some(duration::to_proto(SCRIPT_TIMEOUT)),
            ..Default::default()
        };
        let fleet = self.sandboxes.fleet();
        let ran = fleet.call(&sandbox.node, |mut client| {
            let request = job.request(script.clone());
            async move { client.exec(request).await }
        });
        let described = fleet.call(&sandbox.node, |mut client| {
            let request = job.request(GetSandboxRequest { sandbox_id: sandbox_id.clone() });
            async move { client.get_sandbox(request).await }
        });
        let (ran, described) = tokio::join!(ran, described);
        // An image with no shell still has its limits.
        let programs = ran.map(|ran| ran.into_inner().stdout).unwrap_or_default();
        let resources = described?.into_inner().sandbox.and_then(|sandbox| sandbox.resources);
        Ok(clip(programs, MAX_SYSTEM_CHARACTERS) + &limits(resources.unwrap_or_default()))
    }
}

fn decode(ProjectFile { path, data, truncated }: ProjectFile) -> InstructionFile {
    let mut text = encoding_rs::UTF_8.decode(&data).0.replace("\r\n", "\n");
    if truncated {
        // Half of a line may hold half of a secret, which masking would not recognise.
        text.truncate(text.rfind('\n').unwrap_or(0));
        text += "\nIt goes on: read the file for the rest.";
    }
    InstructionFile { path, text: text.trim().into() }
}

fn limits(Resources { memory_bytes, cpus, processes, disk_bytes }: Resources) -> String {
    let size = |bytes: i64| ByteSize(bytes.unsigned_abs());
    format!(
        "Limits: {} of memory, {cpus} CPU, {processes} processes and threads, {} of files.",
        size(memory_bytes),
        size(disk_bytes)
    )
}
