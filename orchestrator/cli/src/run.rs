//! `berth run`: sends one task to a session and shows its turn live.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{
    client::Connection,
    ctrl_c::CtrlC,
    input, outcome,
    output::Output,
    pending::Pending,
    start::Start,
    view,
    watch::{Subject, Watch},
};

const MAX_TASK_MIB: u64 = 1;
const TITLE_CHARACTERS: usize = 60;

#[derive(clap::Args)]
pub struct Run {
    /// What to do, or - to read that from standard input
    task: String,
    /// Bring the files that the turn made or changed into this folder
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Show no progress, and print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    connection: Connection,
}

impl Run {
    pub async fn run(self) -> Result<u8> {
        let task = input::text_or_stdin(self.task, MAX_TASK_MIB).context("cannot read the task")?;
        ensure!(!task.trim().is_empty(), "the task is blank; say what the agent is to do");
        let Start { file, no_ignore, .. } = &self.start;
        let output = self.output.map(|folder| Output::new(folder, file, *no_ignore)).transpose()?;
        let uploads = file.clone();
        let client = self.connection.open()?;
        let mut started = self.start.session(&client, view::title(&task, TITLE_CHARACTERS)).await?;
        let message = started.message(&task);
        let session_id = &message.session_id;
        if let Err(error) = outcome::check_protected_paths(&client, &message, &uploads).await {
            started.delete_if_unused(&client).await;
            return Err(error);
        }
        let updates = client.follow(&started.session).await?;
        let ctrl_c = CtrlC::catch(session_id)?;
        let send = async || client.sessions().send_message(message.clone()).await;
        if let Err(error) = client.call(send).await {
            if !error.is_rejection() {
                return Err(error).context(format!("session {session_id} may have the task"));
            }
            started.delete_if_unused(&client).await;
            return Err(error.into());
        }

        let session = &started.session;
        let pending = Pending::of(session);
        let watch = Watch { client: &client, session, ctrl_c, pending, json: self.json, output };
        watch.until_it_ends(Subject::Message(&message.request_id), updates).await
    }
}
