//! The guest's mode for a container that runs an environment's setup. It only serves the proxy.
//!
//! The container's files become an image, so the guest writes none, and deletes its own executable.

use std::convert::Infallible;
use std::{fs, io};

use berth_wire::Stream;
use berth_wire::message::{Boot, Call, Cause, Fault, Request};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

use crate::process::Children;
use crate::proxy::Proxy;

pub fn run() -> io::Result<Infallible> {
    let mut own_path = std::env::current_exe()?;
    fs::remove_file(&own_path)?;
    own_path.pop();
    // The base image may have files of its own there.
    let _ = fs::remove_dir(own_path);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let proxy: &Proxy = Box::leak(Box::default());
    LocalSet::new().block_on(&runtime, async {
        let child_changed = signal(SignalKind::child())?;
        spawn_local(async { Children::default().reap(child_changed).await });
        crate::serve(move |stream| drop(spawn_local(answer(proxy, stream)))).await
    })
}

async fn answer(proxy: &Proxy, stream: Stream) {
    let sender = stream.sender.clone();
    if let Err(fault) = route(proxy, stream).await {
        sender.fail(&fault);
    }
}

async fn route(proxy: &Proxy, mut stream: Stream) -> Result<(), Fault> {
    let Request { call } = stream.receiver.receive().await?;
    match call {
        Some(Call::Configure(settings)) => {
            if settings.proxy {
                proxy.listen().await?;
            }
            let boot = Boot { id: crate::SET_UP_ARGUMENT.into(), ..Boot::default() };
            Ok(stream.sender.send(&boot).await?)
        }
        Some(Call::Ping(())) => Ok(stream.sender.send(&()).await?),
        Some(Call::AcceptProxyConnection(())) => proxy.tunnel_next_connection(stream).await,
        _ => Err(Fault::new(Cause::Unsupported, "the guest of a set-up only offers the proxy")),
    }
}
