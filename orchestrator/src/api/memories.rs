use berth_shared::server::Server;

use super::{Api, Result};

pub fn add_to(_: Api, server: Server) -> Server {
    server
}

pub fn check_settings(_: Option<&berth_api::v1::MemorySettings>) -> Result<()> {
    Ok(())
}
