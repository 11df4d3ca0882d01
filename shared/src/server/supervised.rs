//! `--supervised`: how a server talks to the `berth up` that started it.

use std::io::{self, Write};

use crate::shutdown::Shutdown;

/// Prints the server's URL, and requests a shutdown when standard input closes. That happens
/// however the parent ends, even by `kill -9`.
pub fn attach(url: &str, shutdown: &Shutdown) {
    // If this fails the parent is gone, and the input is closed too.
    let _ = writeln!(io::stdout(), "{url}");
    let stop = shutdown.token();
    // A thread of its own, since a blocking task would keep the runtime from exiting.
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        tracing::info!("shutting down");
        stop.cancel();
    });
}
