//! A session's events: sent, listed and streamed.
//!
//! Nothing is stored for them. They are translated from the session's log (`translate`), with ids
//! made from what the log holds (`ids`), so every replica gives the same ones at any time.

mod content;
mod ids;
mod list;
mod log;
mod outcomes;
mod send;
mod stored_files;
mod stream;
mod translate;

use axum::routing::get;

pub use self::outcomes::outcome_evaluations;
pub use self::send::{Initial, initial_messages, render_initial};
use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .route("/sessions/{id}/events", get(list::list).post(send::send))
        .route("/sessions/{id}/events/stream", get(stream::stream))
        .route("/sessions/{id}/threads/{thread_id}/events", get(list::list))
        .route("/sessions/{id}/threads/{thread_id}/stream", get(stream::stream))
}
