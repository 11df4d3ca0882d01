//! `berth diff`: prints the changes to what a session cloned or was sent, as a patch.

use std::io;

use anyhow::Result;
use berth_api::v1::GetDiffRequest;

use crate::{client::Connection, exit, output::left_out, view};

#[derive(clap::Args)]
pub struct Diff {
    session: String,
    /// Only this part of the work folder, with paths relative to it
    folder: Option<String>,
    /// Only what this turn changed
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    turn: Option<i32>,
    /// Include the new files that git ignores
    #[arg(long)]
    no_ignore: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Diff {
    pub async fn run(self) -> Result<u8> {
        let client = self.connection.open()?;
        let request = GetDiffRequest {
            session_id: self.session,
            turn: self.turn.unwrap_or_default(),
            path: self.folder.unwrap_or_default(),
            include_ignored: self.no_ignore,
        };
        let open = async || client.workspace().get_diff(request.clone()).await;
        let mut chunks = client.call(open).await?;
        let mut stdout = view::Relay::to(io::stdout());
        let mut omitted = Vec::new();
        while let Some(chunk) = chunks.message().await.map_err(|status| client.explain(status))? {
            stdout.write(&chunk.data)?;
            omitted.extend(chunk.left_out);
        }
        left_out::show(&omitted, &request.session_id, &request.path);
        Ok(if omitted.iter().any(left_out::is_loss) { exit::FILES_MISSING } else { exit::SUCCESS })
    }
}
