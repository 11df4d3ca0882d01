//! The guest's side of the HTTP proxy: a port on the loopback whose connections are passed to the
//! service.

mod dns;
mod routes;

use std::cell::OnceCell;

use berth_wire::message::{Cause, Fault};
use berth_wire::{PROXY_ADDRESS as ADDRESS, Stream};
use tokio::net::TcpListener;

pub use self::routes::Routes;

#[derive(Default)]
pub struct Proxy(OnceCell<TcpListener>);

impl Proxy {
    pub async fn listen(&self) -> Result<(), Fault> {
        if self.0.get().is_none() {
            let listener = TcpListener::bind(ADDRESS).await;
            let _ = self.0.set(listener.map_err(|error| Fault::io(ADDRESS, &error))?);
        }
        Ok(())
    }

    /// Accepts one connection and passes it over `stream`. While the service is not accepting,
    /// connections wait in the listener's backlog.
    pub async fn tunnel_next_connection(&self, stream: Stream) -> Result<(), Fault> {
        let listener = self.0.get().ok_or(Fault::new(Cause::Unready, "the proxy is off"))?;
        let (socket, _) = tokio::select! {
            accepted = listener.accept() => accepted.map_err(|error| Fault::io(ADDRESS, &error))?,
            () = stream.sender.abandoned() => return Ok(()),
        };
        let _ = socket.set_nodelay(true);
        stream.sender.send(&()).await?;
        stream.splice(socket).await;
        Ok(())
    }
}
