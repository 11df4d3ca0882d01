//! `berth answer`: sends a waiting turn its approval or answer, then shows the rest of the turn.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{
    client::Connection,
    ctrl_c::CtrlC,
    input,
    output::Output,
    pending::Pending,
    watch::{self, Subject, Watch},
};

const MAX_ANSWER_MIB: u64 = 1;

#[derive(clap::Args)]
pub struct Answer {
    session: String,
    /// The call or question to answer [default: prompt for each, or list them if there is no terminal]
    #[arg(requires = "answer")]
    call: Option<String>,
    /// `yes` or `no REASON` for an approval; a value, a JSON object, `accept`, `decline` or `cancel`
    /// for an MCP server's question; otherwise the text, or - for standard input
    answer: Option<String>,
    /// Bring the files that the turn made or changed into this folder
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Include what git ignores in --output
    #[arg(long, requires = "output")]
    no_ignore: bool,
    /// Show no progress, and print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Answer {
    pub async fn run(self) -> Result<u8> {
        let output =
            self.output.map(|folder| Output::new(folder, &[], self.no_ignore)).transpose()?;
        let client = self.connection.open()?;
        let session = client.session(&self.session).await?;
        ensure!(
            watch::has_turn(&session),
            "session {0} has no turn in flight; `berth sessions show {0}` has its conversation",
            self.session
        );
        let updates = client.follow(&session).await?;
        let mut pending = Pending::of(&session);
        if let Some((call, answer)) = self.call.zip(self.answer) {
            let answer = input::text_or_stdin(answer, MAX_ANSWER_MIB);
            pending.answer(&client, &call, &answer.context("cannot read the answer")?).await?;
        }
        let ctrl_c = CtrlC::catch(&session.session_id)?;
        let watch =
            Watch { client: &client, session: &session, ctrl_c, pending, json: self.json, output };
        watch.until_it_ends(Subject::RunningTurn, updates).await
    }
}
