//! `berth diff`: a session's work on its repository, as a patch.

use std::io::{self, IsTerminal};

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
        let mut pieces = client.call(open).await?;
        let (mut stdout, mut decoder) = (io::stdout(), view::Decoder::default());
        while let Some(piece) = pieces.message().await.map_err(|status| client.explain(status))? {
            if stdout.is_terminal() {
                view::write(&mut stdout, view::inert(&decoder.text(&piece.data)).as_bytes())?;
            } else {
                view::write(&mut stdout, &piece.data)?;
            }
        }
        Ok(())
    }
}
