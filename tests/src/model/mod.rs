//! A model server that follows a script, for tests and the demo.
//!
//! It speaks Anthropic Messages, OpenAI Responses and Chat Completions, and refuses what the
//! strictest real server would. It shares no code with Berth's adapters. A script is a function of
//! the request, so retries, restarts and concurrent sessions all get the right reply.
//!
//! ```no_run
//! # use berth_tests::{Launch, model::{Model, Reply}};
//! # async fn example(sandbox: berth_tests::Service) {
//! let model = Model::replies([Reply::bash("echo hi"), Reply::text("Done.")]).await;
//! let berth = Launch::orchestrator(&sandbox).model(&model).start().await;
//! # }
//! ```

mod anthropic;
mod barrier;
mod chat;
mod local;
mod rejections;
mod reply;
mod request;
mod responses;
mod rules;
mod server;
mod stream;

pub use barrier::Barrier;
pub use local::local_model;
pub use reply::{Reply, Stop};
pub use request::{Call, Message, Protocol, Request, ToolResult};
pub use server::Model;
