//! `berth diff`: prints a session's changes to its repository as a patch.

use std::io;

use anyhow::Result;
use berth_api::v1::GetDiffRequest;

use crate::{client::Connection, view};

#[derive(clap::Args)]
pub struct Diff {
    session: String,
    #[command(flatten)]
    connection: Connection,
}

impl Diff {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        let request = GetDiffRequest { session_id: self.session };
        let open = async || client.workspace().get_diff(request.clone()).await;
        let mut chunks = client.call(open).await?;
        let mut stdout = view::Relay::to(io::stdout());
        while let Some(chunk) = chunks.message().await.map_err(|status| client.explain(status))? {
            stdout.write(&chunk.data)?;
        }
        Ok(())
    }
}
