//! Handles Ctrl-C. The first press asks for an orderly stop. A second press before the stop has
//! finished exits the program.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{exit, view};

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Pressed;

/// Drops `work` at the first press.
pub async fn unless_pressed<T>(work: impl Future<Output = T>) -> Result<T, Pressed> {
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(Pressed),
        done = work => Ok(done),
    }
}

#[derive(Default)]
pub struct CtrlC {
    stopping: AtomicBool,
    pressed: Notify,
}

impl CtrlC {
    pub fn catch(session_id: &str) -> io::Result<Arc<Self>> {
        let mut signals = signal(SignalKind::interrupt())?;
        let exit_note = format!("\n[leaving; session {session_id} may still be at work]");
        let ctrl_c = Arc::new(Self::default());
        let shared = ctrl_c.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if shared.stopping.swap(true, Ordering::Relaxed) {
                    view::note(&exit_note);
                    std::process::exit(exit::INTERRUPTED.into());
                }
                shared.pressed.notify_one();
            }
        });
        Ok(ctrl_c)
    }

    pub async fn pressed(&self) {
        self.pressed.notified().await;
    }

    /// Marks the stop as finished, so that the next press counts as a first one again.
    pub fn reset(&self) {
        self.stopping.store(false, Ordering::Relaxed);
    }
}
